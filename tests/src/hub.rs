//! A stand-in for the Hugging Face hub on 127.0.0.1.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::net::TcpListener;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use serde_json::json;
use tiny_http::{Header, Request, Response, Server};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves files until it is dropped. Pass [`MockHub::url`] to `Run::hub`.
pub struct MockHub {
    server: Arc<Server>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// By the path of their URL.
    files: BTreeMap<String, Vec<u8>>,
    requests: usize,
    token: Option<String>,
    pause: Duration,
    /// The most bytes of a file that are sent.
    cut: Option<usize>,
}

impl MockHub {
    pub fn start() -> Self {
        let hub = Self { server: Arc::new(Server::http("127.0.0.1:0").unwrap()), state: Arc::default() };
        let (server, state) = (hub.server.clone(), hub.state.clone());
        thread::spawn(move || server.incoming_requests().for_each(|request| answer(request, &state)));
        hub
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.server.server_addr())
    }

    /// The address of a hub that is down: a port that was free a moment ago.
    pub fn closed_url() -> String {
        format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap())
    }

    /// Serves the files in `folder` as the model `id`.
    pub fn add_model(&self, id: &str, folder: impl AsRef<Path>) {
        for entry in fs::read_dir(folder).unwrap().map(Result::unwrap).filter(|entry| entry.path().is_file())
        {
            let url = format!("/{id}/resolve/main/{}", entry.file_name().display());
            self.state.lock().unwrap().files.insert(url, fs::read(entry.path()).unwrap());
        }
    }

    pub fn add_dataset_file(&self, id: &str, revision: &str, path: &str, content: impl Into<Vec<u8>>) {
        let url = format!("/datasets/{id}/resolve/{}/{path}", revision.replace('/', "%2F"));
        self.state.lock().unwrap().files.insert(url, content.into());
    }

    /// From now on, answers 401 to a request without this token.
    pub fn require_token(&self, token: &str) {
        self.state.lock().unwrap().token = Some(format!("Bearer {token}"));
    }

    /// From now on, waits this long before each 8 KiB or less of a file.
    pub fn slow_down(&self, pause: Duration) {
        self.state.lock().unwrap().pause = pause;
    }

    /// From now on, sends no more than this of any file, while announcing all of it.
    pub fn cut_off(&self, bytes: Option<usize>) {
        self.state.lock().unwrap().cut = bytes;
    }

    /// How many requests have come.
    pub fn requests(&self) -> usize {
        self.state.lock().unwrap().requests
    }
}

impl Drop for MockHub {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

fn answer(request: Request, state: &Mutex<State>) {
    let mut state = state.lock().unwrap();
    state.requests += 1;
    let path = request.url().split('?').next().unwrap_or_default().replace(COMMIT, "main");
    let has_token = |token: &String| request.headers().iter().any(|header| header.value == token.as_str());
    let (status, body) = match state.files.get(&path).cloned().or_else(|| listing(&state, &path)) {
        _ if !state.token.as_ref().is_none_or(has_token) => (401, Vec::new()),
        Some(body) => (200, body),
        None => (404, Vec::new()),
    };
    let mut hasher = DefaultHasher::new();
    body.hash(&mut hasher);
    let mut headers = vec![Header::from_bytes("ETag", format!("\"{:x}\"", hasher.finish())).unwrap()];
    // Like a mirror, it names no commit for a missing file.
    headers.extend((status == 200).then(|| Header::from_bytes("X-Repo-Commit", COMMIT).unwrap()));
    let sent = body[..body.len().min(state.cut.unwrap_or(usize::MAX))].to_vec();
    let (length, body) = (body.len(), Slow(io::Cursor::new(sent), state.pause));
    drop(state);
    let response = Response::new(status.into(), headers, body, Some(length), None);
    let _ = request.respond(response.with_chunked_threshold(usize::MAX));
}

fn listing(state: &State, path: &str) -> Option<Vec<u8>> {
    let prefix = path.strip_prefix("/api")?.replace("/tree/", "/resolve/") + "/";
    let paths = state.files.keys().filter_map(|url| url.strip_prefix(&prefix));
    let entries: Vec<_> =
        paths.map(|path| json!({"type": "file", "oid": "0", "size": 0, "path": path})).collect();
    (!entries.is_empty()).then(|| json!(entries).to_string().into_bytes())
}

struct Slow(io::Cursor<Vec<u8>>, Duration);

impl Read for Slow {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        thread::sleep(self.1);
        self.0.by_ref().take(8192).read(buffer)
    }
}
