//! Requests to the hub, each given up when the hub falls silent.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{env, fmt, thread};

use anyhow::{Result, anyhow, bail, ensure};
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClient, HFClientSync, HFError, HFRepositorySync, HFResult, RepoType};
use indicatif::{ProgressBar, ProgressStyle};

/// The hub is down, out of reach, or turned off by `HF_HUB_OFFLINE`.
#[derive(Clone, Debug)]
pub struct Unreachable(String);

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unreachable {}

/// Set by the first failure to reach the hub, so that a run waits for it only once.
static OUTAGE: OnceLock<Unreachable> = OnceLock::new();

pub(crate) fn is_offline() -> bool {
    env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "ON", "YES", "TRUE"].contains(&value.to_uppercase().as_str()))
}

/// Whether `name` has the form `NAME` or `OWNER/NAME`.
pub(crate) fn is_id(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_part)
}

/// Downloads one file into the cache. `None`: the hub has no such file.
pub(crate) fn download<T: RepoType>(id: &str, revision: &str, name: &str) -> Result<Option<PathBuf>> {
    let (revision, file) = (revision.to_owned(), name.to_owned());
    // A mirror may fetch a large file whole before it answers; for a small one it has no such excuse.
    let is_small = name.ends_with(".json") || name.ends_with(".txt");
    request::<T, _>(id, name, is_small, move |repo, progress| {
        loop {
            match repo.download_file().filename(&file).revision(&revision).progress(progress.clone()).send() {
                // Another process is downloading the same file.
                Err(HFError::CacheLockTimeout { .. }) => {}
                other => return other,
            }
        }
    })
}

/// The paths of all files at `revision`, sorted. `None`: the hub has no such repository or revision.
pub(crate) fn list<T: RepoType>(id: &str, revision: &str) -> Result<Option<Vec<String>>> {
    let revision = revision.to_owned();
    request::<T, _>(id, "", true, move |repo, _| {
        let entries = repo.list_tree().revision(revision).recursive(true).send()?;
        let path = |entry| if let RepoTreeEntry::File { path, .. } = entry { Some(path) } else { None };
        let mut paths: Vec<String> = entries.into_iter().filter_map(path).collect();
        paths.sort();
        Ok(paths)
    })
}

enum Event<R> {
    Bytes { done: u64, total: u64 },
    Done(HFResult<R>),
}

struct Reporter<R>(Sender<Event<R>>);

impl<R: Send> ProgressHandler for Reporter<R> {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let (done, total) = match event {
            DownloadEvent::Start { total_bytes, .. } => (0, *total_bytes),
            DownloadEvent::Progress { files } if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes)
            }
            DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. } => {
                (*bytes_completed, *total_bytes)
            }
            _ => return,
        };
        let _ = self.0.send(Event::Bytes { done, total });
    }
}

/// Runs `call` on its own thread, since the client has no timeout. The deadline is on silence, so a
/// slow download may take as long as it needs.
fn request<T: RepoType, R: Send + 'static>(
    id: &str,
    label: &str,
    is_small: bool,
    call: impl FnOnce(HFRepositorySync<T>, Progress) -> HFResult<R> + Send + 'static,
) -> Result<Option<R>> {
    ensure!(!is_offline(), Unreachable("it is not in the cache, and HF_HUB_OFFLINE is set".into()));
    if let Some(outage) = OUTAGE.get() {
        bail!(outage.clone());
    }
    let (owner, name) = hf_hub::split_id(id);
    let repo = client()?.repository(T::default(), owner, name);
    let (sender, events) = mpsc::channel();
    thread::spawn(move || {
        let result = call(repo, Progress::new(Reporter(sender.clone())));
        let _ = sender.send(Event::Done(result));
    });

    let mut patience = seconds("HF_HUB_ETAG_TIMEOUT", 10).min(if is_small { 10 } else { 3600 });
    let mut bar = None;
    loop {
        match events.recv_timeout(Duration::from_secs(patience)) {
            Ok(Event::Bytes { done, total }) => {
                patience = seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30);
                if !is_small {
                    bar.get_or_insert_with(|| download_bar(id, label, total)).set_position(done);
                }
            }
            Ok(Event::Done(Ok(value))) => return Ok(Some(value)),
            Ok(Event::Done(Err(error))) => return explain(error).map(|()| None),
            Err(RecvTimeoutError::Timeout) => bail!(outage(&format!("no answer for {patience} seconds"))),
            Err(RecvTimeoutError::Disconnected) => bail!("the download stopped unexpectedly"),
        }
    }
}

/// `Ok` when the hub only says that there is no such thing.
fn explain(error: HFError) -> Result<()> {
    match error {
        HFError::EntryNotFound { .. } | HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } => {
            Ok(())
        }
        HFError::Http { context } if context.status.as_u16() == 404 => Ok(()),
        HFError::Http { context } if context.status.is_server_error() => {
            bail!(outage(&format!("it answered {}", context.status)))
        }
        HFError::RateLimited { .. } => bail!(outage("it is refusing requests as too many (429)")),
        HFError::Request { source, .. } => bail!(outage(&anyhow!(source).root_cause().to_string())),
        HFError::AuthRequired { context } | HFError::Forbidden { context } => bail!(
            "the hub refused access ({}); check the name, and set HF_TOKEN if it is private or gated",
            context.status
        ),
        other => Err(other.into()),
    }
}

fn outage(cause: &str) -> Unreachable {
    let endpoint = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    OUTAGE.get_or_init(|| Unreachable(format!("cannot reach the hub at {endpoint}: {cause}"))).clone()
}

fn client() -> Result<&'static HFClientSync> {
    static CLIENT: OnceLock<HFResult<HFClientSync>> = OnceLock::new();
    let client = CLIENT.get_or_init(|| HFClient::builder().retry_max_attempts(2).build_sync());
    client.as_ref().map_err(|error| anyhow!("cannot set up the hub client; check HF_ENDPOINT: {error}"))
}

fn seconds(variable: &str, default: u64) -> u64 {
    env::var(variable).ok().and_then(|value| value.parse().ok()).unwrap_or(default).max(1)
}

fn download_bar(id: &str, file: &str, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(bytes).with_style(style).with_message(format!("{id}: {}", file.escape_debug()))
}
