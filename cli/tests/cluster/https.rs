//! A client for the HTTPS ports, which sends its token in the URL as Topograph's clients would.

use std::path::PathBuf;

use crate::harness::{Cluster, block_on, until};

pub struct Https {
    pub url: String,
    pub ca: PathBuf,
    pub token: String,
}

impl Cluster {
    pub fn https(&self, controller: &str, token: &str) -> Https {
        let url = self.process(controller)["http"].as_str().unwrap().into();
        Https { url, ca: self.path("dev/ca.pem"), token: token.trim().into() }
    }
}

impl Https {
    /// `call` is a method and a path.
    pub fn call(&self, call: &str, body: &str) -> (u16, String) {
        self.send(call, body, false)
    }

    pub fn call_as_bearer(&self, call: &str, body: &str) -> (u16, String) {
        self.send(call, body, !self.token.is_empty())
    }

    /// As the web page sends an action.
    pub fn call_with_json(&self, call: &str, body: &str) -> (u16, String) {
        self.send_with(call, body, !self.token.is_empty(), &[("content-type", "application/json")])
    }

    pub fn client(&self) -> reqwest::Client {
        rackem_discovery::choose_tls_provider();
        let ca = reqwest::Certificate::from_pem(&std::fs::read(&self.ca).unwrap()).unwrap();
        reqwest::Client::builder().no_proxy().tls_certs_only([ca]).build().unwrap()
    }

    fn send(&self, call: &str, body: &str, as_bearer: bool) -> (u16, String) {
        self.send_with(call, body, as_bearer, &[])
    }

    pub fn send_with(&self, call: &str, body: &str, as_bearer: bool, headers: &[(&str, &str)]) -> (u16, String) {
        let client = self.client();
        let (method, path) = call.split_once(' ').unwrap();
        let user = if self.token.is_empty() || as_bearer { "//".into() } else { format!("//any:{}@", self.token) };
        let request = client.request(method.parse().unwrap(), self.url.replace("//", &user) + path);
        let request = if as_bearer { request.bearer_auth(&self.token) } else { request };
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        block_on(async {
            let answer = request.body(body.to_owned()).send().await.unwrap();
            (answer.status().as_u16(), answer.text().await.unwrap())
        })
    }

    /// Asks again if the leader changes, since results are in its memory.
    pub fn generate(&self, body: &str) -> (u16, String) {
        until("the request has a result", || match self.call("POST /v1/generate", body) {
            (202, id) => {
                let poll =
                    || Some(self.call(&format!("GET /v1/topology?uid={id}"), "")).filter(|(status, _)| *status != 202);
                Some(until("the request is done", poll)).filter(|(status, _)| ![404, 503].contains(status))
            }
            other => Some(other).filter(|(status, _)| *status != 503),
        })
    }
}
