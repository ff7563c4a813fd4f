//! A shell command that ends, with all that it started, when this program does.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

/// How long a command has to end by itself once its input or output is closed.
const GRACE: Duration = Duration::from_secs(2);

pub struct Process {
    command: Child,
    /// Leads the command's process group, and kills the group when its input closes. The system closes that
    /// however this program ends, even by SIGKILL, when no code of ours can run.
    guard: Child,
}

impl Process {
    /// Its standard error is ours.
    pub fn start(line: &str) -> io::Result<(Self, ChildStdin, ChildStdout)> {
        let shell = |line: &str, group: u32, output: Stdio| {
            let mut shell = Command::new("/bin/sh");
            shell
                .args(["-c", line])
                .process_group(group.cast_signed())
                .stdin(Stdio::piped())
                .stdout(output)
                .spawn()
        };
        let guard = shell("trap '' HUP INT TERM; read _; kill -s KILL 0", 0, Stdio::null())?;
        let mut command = shell(line, guard.id(), Stdio::piped())?;
        let (input, output) = command.stdin.take().zip(command.stdout.take()).expect("both are piped");
        Ok((Self { command, guard }, input, output))
    }

    /// How it ended, if it does so soon.
    pub fn ending(&mut self) -> Option<ExitStatus> {
        let deadline = Instant::now() + GRACE;
        loop {
            match self.command.try_wait() {
                Ok(None) if Instant::now() < deadline => thread::sleep(Duration::from_millis(5)),
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.ending();
        // Waiting closes the guard's input.
        let _ = self.guard.wait();
        let _ = self.command.kill().and_then(|()| self.command.wait());
    }
}
