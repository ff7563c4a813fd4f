//! How a program prints and ends. Text from a file stays text, and a closed pipe is no failure.

use std::fmt;
use std::io::Write;
use std::process::ExitCode;

/// A wrong call, as opposed to a failure while working: the program exits with 2.
#[derive(Debug)]
pub struct UsageError(pub String);

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}

/// Prints a failure with its causes to standard error, and gives the status to exit with.
pub fn exit_code(result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    let lines: Vec<String> = format!("{error:#}").split('\n').map(printable).collect();
    let _ = writeln!(std::io::stderr(), "error: {}", lines.join("\n  "));
    ExitCode::from(if error.downcast_ref::<UsageError>().is_some() { 2 } else { 1 })
}

/// Prints one line of the result.
pub fn say(line: &str) {
    let _ = writeln!(std::io::stdout(), "{}", printable(line));
}

/// Prints one line to standard error.
pub fn note(line: &str) {
    let _ = writeln!(std::io::stderr(), "{}", printable(line));
}

/// A path as one word of a command that the user may paste.
pub fn shell_word(path: &str) -> String {
    let path = if path.starts_with('-') { format!("./{path}") } else { path.into() };
    shlex::try_quote(&path).map_or_else(|_| path.clone(), Into::into)
}

/// Escapes control characters, newlines included, and those that reverse the writing direction, so
/// that text from a file cannot drive the terminal that shows it.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}
