//! A test's own way into an API server, whether the real one or the stand-in.

use std::path::Path;

use http::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const NODES: &str = "/api/v1/nodes";
/// Each has a kubeconfig context, and on the real server only the permissions that the manual lists under its name.
pub const USERS: [&str; 5] = ["admin", "providers", "k8s", "nfd", "slinky"];

pub struct Server {
    url: String,
    client: reqwest::Client,
    pub folder: TempDir,
    /// Each user's token is its name and this.
    secret: String,
}

impl Server {
    /// Writes a kubeconfig, which trusts `certificate` if there is one.
    pub fn new(url: String, certificate: Option<&Path>, folder: TempDir) -> Server {
        rackem_discovery::choose_tls_provider();
        let roots = certificate.map(|path| reqwest::Certificate::from_pem(&std::fs::read(path).unwrap()).unwrap());
        let client = reqwest::Client::builder().no_proxy().tls_certs_only(roots).build().unwrap();
        let server = Server { url, client, folder, secret: format!("{:032x}", rand::random::<u128>()) };
        // With none, kube would need the system's roots even for plain HTTP.
        let unused = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/discovery/cloud/keys/instance.pem");
        let authority = certificate.unwrap_or(unused.as_ref());
        let config = json!({
            "clusters": [{"name": "test", "cluster": {"server": server.url, "certificate-authority": authority}}],
            "users": USERS.map(|user| json!({"name": user, "user": {"token": server.token(user)}})),
            "contexts": USERS.map(|user| json!({"name": user, "context": {"cluster": "test", "user": user}})),
            "current-context": "admin",
        });
        std::fs::write(server.folder.path().join("kubeconfig"), config.to_string()).unwrap();
        server
    }

    pub fn token(&self, user: &str) -> String {
        format!("{user}-{}", self.secret)
    }

    /// `params`, with those that lead here and make retries quick.
    pub fn params(&self, params: Value) -> Value {
        let mut all = json!({"kubeconfig": self.folder.path().join("kubeconfig"), "retryDelay": "1ms"});
        merge(&mut all, &params);
        all
    }

    pub async fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<String, String> {
        let content = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = self.client.request(method, format!("{}{path}", self.url)).bearer_auth(self.token("admin"));
        let request = request.header("content-type", content).body(body.map(Value::to_string).unwrap_or_default());
        let response = request.send().await.map_err(|error| format!("{error:?}"))?;
        let (status, text) = (response.status(), response.text().await.unwrap());
        if status.is_success() { Ok(text) } else { Err(format!("{path}: {status}: {text}")) }
    }

    pub async fn get(&self, path: &str) -> Value {
        self.call(Method::GET, path, None).await.unwrap().parse().unwrap()
    }

    pub async fn list(&self, collection: &str) -> Vec<Value> {
        self.get(collection).await["items"].as_array().unwrap().clone()
    }

    pub async fn create(&self, collection: &str, object: Value) {
        self.call(Method::POST, collection, Some(&object)).await.unwrap();
    }

    pub async fn patch(&self, path: &str, patch: Value) {
        self.call(Method::PATCH, path, Some(&patch)).await.unwrap();
    }

    /// At once, since there is no kubelet to stop a pod.
    pub async fn delete(&self, path: &str) {
        self.call(Method::DELETE, &format!("{path}?gracePeriodSeconds=0"), None).await.unwrap();
    }
}

/// Applies a JSON merge patch.
pub fn merge(target: &mut Value, patch: &Value) {
    let Some(members) = patch.as_object() else { return *target = patch.clone() };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, value) in members {
        match value {
            Value::Null => drop(target.as_object_mut().unwrap().remove(key)),
            _ => merge(&mut target[key], value),
        }
    }
}
