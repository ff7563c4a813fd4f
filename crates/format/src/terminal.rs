//! How a program prints and ends. Text from a file stays text, and a closed pipe is no failure.

use std::fmt;
use std::io::{ErrorKind, Write};
use std::process::ExitCode;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

static LOST_OUTPUT: OnceLock<std::io::Error> = OnceLock::new();
static IS_SILENT: AtomicBool = AtomicBool::new(false);

/// A wrong call, as opposed to a failure while working: the program exits with 2.
#[derive(Debug)]
pub struct UsageError(pub String);

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}

/// What [`report_failure`] gives.
pub fn exit_code(result: anyhow::Result<()>) -> ExitCode {
    report_failure(result).into()
}

/// Prints any failure with its causes to standard error, and gives the status to exit with.
pub fn report_failure(result: anyhow::Result<()>) -> u8 {
    let lost = LOST_OUTPUT.get().map(|error| anyhow::anyhow!("cannot write to standard output: {error}"));
    let Some(error) = result.err().or(lost) else { return 0 };
    let lines: Vec<String> = format!("{error:#}").split('\n').map(printable).collect();
    let _ = writeln!(std::io::stderr(), "error: {}", lines.join("\n  "));
    if error.is::<UsageError>() { 2 } else { 1 }
}

/// From now on only a failure is printed, because another process says all the rest.
pub fn fall_silent() {
    IS_SILENT.store(true, Ordering::Relaxed);
}

/// Prints one line of the result.
pub fn say(line: &str) {
    print(&(printable(line) + "\n"));
}

/// Prints text of the result that is safe for a terminal as it is. A failure shows when the program ends.
pub fn print(text: &str) {
    if !IS_SILENT.load(Ordering::Relaxed)
        && let Err(error) = std::io::stdout().write_all(text.as_bytes())
        && error.kind() != ErrorKind::BrokenPipe
    {
        LOST_OUTPUT.get_or_init(|| error);
    }
}

/// Prints one line to standard error.
pub fn note(line: &str) {
    if !IS_SILENT.load(Ordering::Relaxed) {
        let _ = writeln!(std::io::stderr(), "{}", printable(line));
    }
}

/// A path as one word of a command that the user may paste.
pub fn shell_word(path: &str) -> String {
    let path = if path.starts_with('-') { format!("./{path}") } else { path.into() };
    shlex::try_quote(&path).map_or_else(|_| path.clone(), Into::into)
}

/// Text with a typed `\n`, `\t` or `\\` made the character that it stands for.
pub fn unescaped(typed: &str) -> String {
    let parts: Vec<_> =
        typed.split(r"\\").map(|part| part.replace(r"\n", "\n").replace(r"\t", "\t")).collect();
    parts.join(r"\")
}

/// JSON with the same meaning, in which the characters that JSON leaves raw and a terminal obeys are escaped.
pub fn json_for_terminal(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for c in json.chars() {
        if c != '\n' && drives_terminal(c) {
            shown.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Control characters, newlines included, and those that reverse the writing direction.
fn drives_terminal(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes the characters with which text from a file could drive the terminal that shows it.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if drives_terminal(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}
