//! A stand-in for a reward's server on 127.0.0.1.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use serde_json::Value;
use tiny_http::{Header, Response, Server};

#[derive(Clone)]
pub struct Received {
    /// With its query.
    pub path: String,
    pub authorization: Option<String>,
    pub body: Value,
    pub at: Instant,
}

/// Answers until it is dropped.
pub struct MockServer {
    server: Arc<Server>,
    received: Arc<Mutex<Vec<Received>>>,
}

impl MockServer {
    /// `answer` gets the number of earlier requests and this one's body, and gives a status and a body. A 429
    /// asks for a pause of two seconds.
    pub fn start(answer: impl Fn(usize, &Value) -> (u16, String) + Send + 'static) -> Self {
        let mock = Self { server: Arc::new(Server::http("127.0.0.1:0").unwrap()), received: Arc::default() };
        let (server, received) = (mock.server.clone(), mock.received.clone());
        thread::spawn(move || {
            for (number, mut request) in server.incoming_requests().enumerate() {
                let header = request.headers().iter().find(|header| header.field.equiv("Authorization"));
                let (path, authorization) =
                    (request.url().into(), header.map(|header| header.value.to_string()));
                let body: Value = serde_json::from_reader(request.as_reader()).unwrap();
                received.lock().unwrap().push(Received {
                    path,
                    authorization,
                    body: body.clone(),
                    at: Instant::now(),
                });
                let (status, text) = answer(number, &body);
                let mut response = Response::from_string(text).with_status_code(status);
                if status == 429 {
                    response.add_header(Header::from_bytes("Retry-After", "2").unwrap());
                }
                let _ = request.respond(response);
            }
        });
        mock
    }

    /// Host and port.
    pub fn address(&self) -> String {
        self.server.server_addr().to_string()
    }

    pub fn received(&self) -> Vec<Received> {
        self.received.lock().unwrap().clone()
    }
}

impl Drop for MockServer {
    fn drop(&mut self) {
        self.server.unblock();
    }
}
