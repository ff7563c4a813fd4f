//! Running a program in a folder of its own.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// The path of `rlhf-data` or `rlhf-train`: in the nearest folder above the test executable that has it.
pub fn program(name: &str) -> PathBuf {
    let test = std::env::current_exe().expect("the test executable has a path");
    let file = format!("{name}{}", std::env::consts::EXE_SUFFIX);
    let found = test.ancestors().skip(1).map(|folder| folder.join(&file)).find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{name} is not built; run `cargo build --release --workspace`"))
}

/// An empty folder that is removed afterwards.
pub struct Scratch(TempDir);

impl Default for Scratch {
    fn default() -> Self {
        Self::new()
    }
}

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().expect("a temporary folder"))
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// Writes a file, with the folders above it.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("cannot read {name}: {error}"))
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    pub fn json_lines(&self, name: &str) -> Vec<Value> {
        self.text(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The lines of one kind in a run's metrics.jsonl.
    pub fn events(&self, run: &str, event: &str) -> Vec<Value> {
        self.json_lines(&format!("{run}/metrics.jsonl"))
            .into_iter()
            .filter(|line| line["event"] == event)
            .collect()
    }

    /// Holds a PPO run to a recorded case: the responses that the oracle replayed, and its figures.
    #[track_caller]
    pub fn assert_replay(&self, run: &str, case: &Value) {
        let rollouts = self.json_lines(&format!("{run}/rollouts.jsonl"));
        let responses = Value::from_iter(rollouts.iter().map(|line| line["response_ids"].clone()));
        assert_eq!(responses, case["responses"], "{run}");
        self.assert_events(run, case);
    }

    /// Holds a PPO run's steps and rounds to every figure that the oracle printed.
    #[track_caller]
    pub fn assert_events(&self, run: &str, oracle: &Value) {
        for event in ["step", "round"] {
            let (ours, theirs) = (self.events(run, event), oracle[event].as_array().unwrap());
            assert_eq!(ours.len(), theirs.len());
            for (ours, theirs) in ours.iter().zip(theirs) {
                for (name, expected) in theirs.as_object().unwrap() {
                    // A KL is a difference of log-probabilities, and f32 logits near 100 are 8e-6 apart.
                    let number = |value: &Value| value.as_f64().unwrap();
                    let is_rounding = name == "kl"
                        && (number(&ours[name]) - number(expected)).abs()
                            < 5e-5 * number(&ours["response_length"]);
                    if !is_rounding {
                        crate::assert_near(&format!("{run}, {name} in {ours}"), &ours[name], expected);
                    }
                }
            }
        }
    }

    pub fn table(&self, name: &str) -> crate::Table {
        crate::Table::read(self.path(name))
    }

    /// Copies the files of `fixtures/models/NAME` to the folder `NAME`.
    pub fn with_model(self, name: &str) -> Self {
        self.with_fixtures(&format!("models/{name}"), name)
    }

    /// Copies the files of `fixtures/FOLDER` to the folder `name`.
    pub fn with_fixtures(self, folder: &str, name: &str) -> Self {
        for entry in fs::read_dir(crate::fixture(folder)).unwrap().map(Result::unwrap) {
            self.write(&format!("{name}/{}", entry.file_name().display()), fs::read(entry.path()).unwrap());
        }
        self
    }

    /// Rewrites a JSON file.
    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = serde_json::from_slice(&self.read(name)).unwrap();
        edit(&mut value);
        self.write(name, value.to_string());
    }

    /// The names at the top of the folder, hidden ones too, sorted.
    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.root()).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().display().to_string()).collect();
        names.sort();
        names
    }

    /// `rlhf-data` with `line`, split at spaces, as its first arguments.
    pub fn data(&self, line: &str) -> Run {
        self.run(program("rlhf-data"), line)
    }

    /// `rlhf-train`, likewise.
    pub fn train(&self, line: &str) -> Run {
        self.run(program("rlhf-train"), line)
    }

    /// Any program, run in this folder. The hub is off, its cache empty and no GPU visible, unless
    /// the [`Run`] says otherwise.
    pub fn run(&self, program: impl AsRef<OsStr>, line: &str) -> Run {
        let mut command = Command::new(program);
        command.current_dir(self.root()).args(line.split_whitespace());
        command.env_remove("RLHF_REWARD_KEY");
        Run(command)
            .env("NO_PROXY", "127.0.0.1")
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HUB_CACHE", self.path(".hub"))
            .env("CUDA_VISIBLE_DEVICES", "")
    }
}

/// A command about to be run.
#[must_use]
pub struct Run(Command);

impl Run {
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.0.arg(argument);
        self
    }

    /// A flag whose value may hold spaces.
    pub fn flag(self, flag: &str, value: impl AsRef<OsStr>) -> Self {
        self.arg(flag).arg(value)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn stdin(mut self, file: &Path) -> Self {
        self.0.stdin(fs::File::open(file).unwrap());
        self
    }

    /// Uses the hub at `url`, with none of the user's settings or tokens.
    pub fn hub(mut self, url: &str) -> Self {
        for name in ["HF_HUB_OFFLINE", "HF_TOKEN", "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"] {
            self.0.env_remove(name);
        }
        self.env("HF_ENDPOINT", url).env("HF_TOKEN_PATH", "")
    }

    /// Uses the user's own hub and cache.
    pub fn real_hub(mut self) -> Self {
        for name in ["HF_HUB_OFFLINE", "HF_HUB_CACHE"] {
            match std::env::var_os(name) {
                Some(value) => self.0.env(name, value),
                None => self.0.env_remove(name),
            };
        }
        // Python's client overflows on a wait of over 24 days, whenever it has to connect anew.
        const WAIT: &str = "HF_HUB_ETAG_TIMEOUT";
        if let Some(seconds) = std::env::var(WAIT).ok().and_then(|text| text.parse::<u64>().ok()) {
            self.0.env(WAIT, seconds.min(24 * 3600).to_string());
        }
        self
    }

    /// For a test that handles the process itself.
    pub fn into_command(self) -> Command {
        self.0
    }

    /// Runs to the end, and asserts only that there was no panic.
    #[track_caller]
    pub fn outcome(mut self) -> Outcome {
        let output = self.0.output().unwrap_or_else(|error| panic!("cannot run {:?}: {error}", self.0));
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let outcome = Outcome {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        };
        assert!(!outcome.stderr.contains("panicked at"), "{}", outcome.stderr);
        outcome
    }

    /// Asserts success, and gives the most resident memory in bytes.
    #[track_caller]
    pub fn peak_bytes(mut self) -> f64 {
        // What the system reports at a child's end starts from its parent's peak, which other tests raise.
        let (mut child, mut kilobytes) = (self.0.stdout(std::process::Stdio::null()).spawn().unwrap(), 0.0);
        while child.try_wait().unwrap().is_none() {
            let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
            let peak = status
                .split_once("VmHWM:")
                .and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
            kilobytes = peak.unwrap_or(kilobytes);
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        assert!(child.wait().unwrap().success() && kilobytes > 0.0, "{:?}", self.0);
        kilobytes * 1024.0
    }

    /// Asserts success.
    #[track_caller]
    pub fn ok(self) -> Outcome {
        self.fails(0, &[])
    }

    /// Asserts the exit `code`, and that standard error has each of `words`.
    #[track_caller]
    pub fn fails(self, code: i32, words: &[&str]) -> Outcome {
        let outcome = self.outcome();
        assert_eq!(outcome.code, Some(code), "{}{}", outcome.stdout, outcome.stderr);
        for word in words {
            assert!(outcome.stderr.contains(word), "no {word:?} in: {}", outcome.stderr);
        }
        outcome
    }
}

#[derive(Debug)]
pub struct Outcome {
    /// `None` if a signal ended the program.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}
