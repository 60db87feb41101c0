//! An API server in memory, which can be made to misbehave and has pods that answer `exec`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;

use super::server::{Server, merge};
use crate::site;

/// Small, so that every list of the site has two pages.
const PAGE_SIZE: usize = 4;

/// Given a call such as `GET /api/v1/nodes?limit=500`, an answer to give in place of the right one.
type Fault = Box<dyn FnMut(&str) -> Option<Response> + Send>;
/// Given a pod's name and a command, its output or its complaint.
type Exec = Box<dyn Fn(&str, &[String]) -> Result<String, String> + Send>;

struct Watcher {
    collection: String,
    selector: String,
    events: mpsc::UnboundedSender<Value>,
}

impl Watcher {
    fn tell(&self, path: &str, event: &Value) {
        if path.starts_with(&self.collection) && selects(&self.selector, &event["object"]) {
            let _ = self.events.send(event.clone());
        }
    }
}

#[derive(Default)]
struct State {
    /// By path.
    objects: BTreeMap<String, Value>,
    version: u64,
    /// One for each version: the object's path, and the event.
    history: Vec<(String, Value)>,
    watchers: Vec<Watcher>,
    fault: Option<Fault>,
    exec: Option<Exec>,
}

pub struct StandIn {
    server: Server,
    state: Arc<Mutex<State>>,
}

impl std::ops::Deref for StandIn {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl StandIn {
    pub async fn with_site() -> StandIn {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        let url = site::serve(axum::Router::new().fallback(move |request| serve(shared.clone(), request))).await;
        let server = Server::new(url, None, tempfile::tempdir().unwrap());
        super::install_site(&server).await;
        StandIn { server, state }
    }

    pub fn on_call(&self, fault: impl FnMut(&str) -> Option<Response> + Send + 'static) {
        self.state.lock().unwrap().fault = Some(Box::new(fault));
    }

    pub fn on_exec(&self, exec: impl Fn(&str, &[String]) -> Result<String, String> + Send + 'static) {
        self.state.lock().unwrap().exec = Some(Box::new(exec));
    }

    /// Ends every watch as a server does that has forgotten its version.
    pub async fn expire_watches(&self) {
        while self.state.lock().unwrap().watchers.is_empty() {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
        for watcher in self.state.lock().unwrap().watchers.drain(..) {
            let _ = watcher.events.send(json!({"type": "ERROR", "object": {"code": 410, "message": "too old"}}));
        }
    }
}

pub fn reply(status: u16, body: Value) -> Response {
    (StatusCode::from_u16(status).unwrap(), body.to_string()).into_response()
}

pub fn refusal(status: u16, message: &str) -> Response {
    reply(status, json!({"kind": "Status", "status": "Failure", "code": status, "message": message}))
}

/// Knows `key=value` alone.
fn selects(selector: &str, object: &Value) -> bool {
    let mut terms = selector.split_terminator(',').map(|term| term.split_once('=').unwrap());
    terms.all(|(key, value)| object["metadata"]["labels"][key] == value)
}

async fn serve(state: Arc<Mutex<State>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let body = serde_json::from_slice(&axum::body::to_bytes(body, usize::MAX).await.unwrap()).unwrap_or(Value::Null);
    let url = reqwest::Url::parse(&format!("http://any{}", head.uri)).unwrap();
    let all =
        |name: &str| Vec::from_iter(url.query_pairs().filter(|pair| pair.0 == name).map(|pair| pair.1.into_owned()));
    let (path, selector, mut state) =
        (url.path().trim_end_matches("/status"), all("labelSelector").concat(), state.lock().unwrap());
    if let Some(response) =
        state.fault.as_mut().and_then(|fault| fault(format!("{} {}", head.method, head.uri).trim_end_matches('?')))
    {
        return response;
    }
    if let Some(pod) = path.strip_suffix("/exec") {
        let outcome = state.exec.as_ref().unwrap()(pod.rsplit('/').next().unwrap(), &all("command"));
        return stream_outcome(Request::from_parts(head, Body::empty()), outcome);
    }
    let is_collection =
        ["/nodes", "/pods", "/nodefeatures", "/nodefeaturegroups"].iter().any(|end| path.ends_with(end));
    match (head.method, state.objects.get(path).cloned()) {
        (Method::GET, _) if !all("watch").is_empty() => {
            let (events, mut receiver) = mpsc::unbounded_channel();
            let watcher = Watcher { collection: path.into(), selector, events };
            let since: usize = all("resourceVersion").concat().parse().unwrap();
            state.history[since..].iter().for_each(|(path, event)| watcher.tell(path, event));
            state.watchers.push(watcher);
            let line = |event: Value| Ok::<_, String>(format!("{event}\n"));
            let lines =
                futures_util::stream::poll_fn(move |task| receiver.poll_recv(task).map(|event| event.map(line)));
            Body::from_stream(lines).into_response()
        }
        (Method::GET, _) if is_collection => {
            let inside = state
                .objects
                .iter()
                .filter(|(key, object)| key.starts_with(&format!("{path}/")) && selects(&selector, object));
            let is_metadata = head
                .headers
                .get("accept")
                .is_some_and(|kinds| kinds.to_str().unwrap().contains("as=PartialObjectMetadataList"));
            let shown =
                |object: &Value| if is_metadata { json!({"metadata": object["metadata"]}) } else { object.clone() };
            let start: usize = all("continue").concat().parse().unwrap_or(0);
            let mut items = Vec::from_iter(inside.skip(start).map(|(_, object)| shown(object)));
            let is_cut = !all("limit").is_empty() && items.drain(PAGE_SIZE.min(items.len())..).count() > 0;
            let next = is_cut.then(|| (start + PAGE_SIZE).to_string());
            reply(
                200,
                json!({"metadata": {"continue": next, "resourceVersion": state.version.to_string()}, "items": items}),
            )
        }
        (Method::POST, _) => match format!("{path}/{}", body["metadata"]["name"].as_str().unwrap()) {
            path if state.objects.contains_key(&path) => refusal(409, "it already exists"),
            path => state.record("ADDED", &path, body),
        },
        (_, None) => refusal(404, "not found"),
        (Method::PATCH, Some(mut object)) => {
            assert_eq!(head.headers["content-type"], "application/merge-patch+json");
            merge(&mut object, &body);
            state.record("MODIFIED", path, object)
        }
        (Method::DELETE, Some(object)) => state.record("DELETED", path, object),
        (_, Some(object)) => reply(200, object),
    }
}

impl State {
    fn record(&mut self, event: &str, path: &str, mut object: Value) -> Response {
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        let told = json!({"type": event, "object": object});
        self.watchers.iter().for_each(|watcher| watcher.tell(path, &told));
        self.history.push((path.into(), told));
        match event {
            "DELETED" => self.objects.remove(path),
            _ => self.objects.insert(path.into(), object.clone()),
        };
        reply(200, object)
    }
}

/// Upgrades to a WebSocket, whose messages each start with a channel: 1 for output, 2 for errors, 3 for the status.
fn stream_outcome(request: Request, outcome: Result<String, String>) -> Response {
    let key = [request.headers()["sec-websocket-key"].as_bytes(), b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"].concat();
    let accept = BASE64_STANDARD.encode(ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, &key));
    let messages = match outcome {
        Ok(output) => [(1, output), (3, json!({"status": "Success"}).to_string())],
        Err(errors) => [(2, errors), (3, json!({"status": "Failure", "message": "exit code 1"}).to_string())],
    };
    tokio::spawn(async move {
        let mut socket = hyper_util::rt::TokioIo::new(hyper::upgrade::on(request).await.unwrap());
        for (channel, text) in messages {
            let frames =
                text.as_bytes().chunks(124).map(|piece| [&[0x82, piece.len() as u8 + 1, channel], piece].concat());
            socket.write_all(&frames.collect::<Vec<_>>().concat()).await.unwrap();
        }
    });
    let headers = [
        ("connection", "Upgrade"),
        ("upgrade", "websocket"),
        ("sec-websocket-accept", &accept),
        ("sec-websocket-protocol", "v4.channel.k8s.io"),
    ];
    (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
}
