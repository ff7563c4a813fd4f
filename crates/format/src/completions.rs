//! The `completions` command that both programs have.

use clap::{Command, Parser};
use clap_complete::Shell;

/// Prints a script that completes this program's commands and flags in a shell
#[derive(Parser)]
#[command(name = "completions")]
pub struct Completions {
    /// The shell that will read it
    shell: Shell,
}

impl Completions {
    pub fn print(&self, mut program: Command) {
        let (name, mut script) = (program.get_name().to_owned(), Vec::new());
        clap_complete::generate(self.shell, &mut program, &name, &mut script);
        // For bash the library spells a name with a hyphen in two ways, and then completes no command's flags.
        let [wrong, right] = ["__subcmd__", "__"].map(|hyphen| name.replace('-', hyphen));
        let script = String::from_utf8_lossy(&script);
        crate::print(&if self.shell == Shell::Bash { script.replace(&wrong, &right) } else { script.into() });
    }
}
