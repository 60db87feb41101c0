//! Headless Chromium, driven through chromedriver. It trusts a cluster's CA as docs/researcher/web.md says to.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Cluster, Ran, block_on, blocks, compile, until};

/// It can resolve no name, so it reaches nothing but the cluster.
const FLAGS: [&str; 8] = [
    "--headless",
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1400,900",
];

/// WebDriver's codes.
pub const ENTER: &str = "\u{e007}";
pub const TAB: &str = "\u{e004}";
pub const DOWN: &str = "\u{e015}";

pub struct Browser {
    driver: Child,
    session: String,
    _home: TempDir,
}

impl Browser {
    pub fn start(cluster: &Cluster) -> Browser {
        let home = tempfile::tempdir().unwrap();
        let trust =
            blocks("docs/researcher/web.md", "sh").into_iter().find(|block| block.contains("certutil")).unwrap();
        Ran::of(cluster.shell(&trust).current_dir(cluster.path("dev")).env("HOME", home.path())).ok();

        let log = home.path().join("driver.log");
        let mut command = Command::new("chromedriver");
        command.arg("--port=0").env("HOME", home.path()).env("TMPDIR", home.path()).process_group(0);
        command.env("LD_PRELOAD", compile("browser.c", home.path()));
        let driver = command.stdout(File::create(&log).unwrap()).spawn().expect("chromedriver is installed");
        let mut browser = Browser { driver, session: String::new(), _home: home };
        let port = until("chromedriver listens", || {
            let said = std::fs::read_to_string(&log).unwrap();
            Some(said.split_once("successfully on port ")?.1.split_once('.')?.0.to_owned())
        });
        browser.session = format!("http://127.0.0.1:{port}/session");
        let wishes = json!({"goog:chromeOptions": {"args": FLAGS}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let made = browser.send("", json!({"capabilities": {"alwaysMatch": wishes}}));
        browser.session += &format!("/{}", made["sessionId"].as_str().unwrap());
        browser
    }

    #[track_caller]
    fn send(&self, path: &str, body: Value) -> Value {
        let mut answer = self.try_send(path, &body).unwrap();
        assert!(answer["value"]["error"].is_null(), "{path} {body}: {answer}");
        answer["value"].take()
    }

    fn try_send(&self, path: &str, body: &Value) -> reqwest::Result<Value> {
        rackem_discovery::choose_tls_provider();
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let request = client.post(format!("{}{path}", self.session)).json(body);
        block_on(async { request.send().await?.json().await })
    }

    pub fn open(&self, address: &str) {
        self.send("/url", json!({"url": address.trim()}));
    }

    pub fn turn_to_new_tab(&self) {
        let tab = until("a page has opened another", || {
            let found = self.send("/goog/cdp/execute", json!({"cmd": "Target.getTargets", "params": {}}));
            found["targetInfos"].as_array()?.iter().find(|target| target["openerId"].is_string()).cloned()
        });
        self.send("/window", json!({"handle": tab["targetId"]}));
    }

    /// Runs in every page that is opened from now on, before the page's own scripts.
    pub fn prepend(&self, source: &str) {
        let params = json!({"source": source});
        self.send("/goog/cdp/execute", json!({"cmd": "Page.addScriptToEvaluateOnNewDocument", "params": params}));
    }

    #[track_caller]
    pub fn value(&self, expression: &str) -> Value {
        self.send("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    #[track_caller]
    pub fn count(&self, selector: &str) -> u64 {
        self.value(&format!("document.querySelectorAll({}).length", json!(selector))).as_u64().unwrap()
    }

    #[track_caller]
    pub fn reach_count(&self, selector: &str, count: u64) {
        until(&format!("there are {count} of {selector}"), || (self.count(selector) == count).then_some(()));
    }

    /// Waits until a visible element has this text in it, and gives all of its text.
    #[track_caller]
    pub fn sees(&self, selector: &str, text: &str) -> String {
        let visible =
            format!("[...document.querySelectorAll({})].filter((one) => one.checkVisibility())", json!(selector));
        let found = format!("{visible}.map((one) => one.innerText).find((all) => all.includes({}))", json!(text));
        until(&format!("{selector} shows {text:?}"), || self.value(&found).as_str().map(String::from))
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.sees(selector, "");
        let found = self.send("/element", json!({"using": "css selector", "value": selector}));
        let element = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.send(&format!("/element/{element}/click"), json!({}));
    }

    /// To whatever has the focus.
    pub fn press(&self, keys: &str) {
        let strokes = keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        self.send("/actions", json!({"actions": [{"type": "key", "id": "keys", "actions": Vec::from_iter(strokes)}]}));
    }

    /// Fails if a script has, or if the page's policy has had to block anything.
    #[track_caller]
    pub fn check_console(&self) {
        let log = self.send("/se/log", json!({"type": "browser"}));
        let errors = Vec::from_iter(log.as_array().unwrap().iter().filter(|entry| entry["source"] != "network"));
        assert!(errors.is_empty(), "{errors:#?}");
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let text = json!({"script": "return document.body.innerText.slice(0, 2000)", "args": []});
            eprintln!("--- the page\n{:?}", self.try_send("/execute/sync", &text));
            eprintln!("--- its console\n{:?}", self.try_send("/se/log", &json!({"type": "browser"})));
        }
        let _ = kill_process_group(Pid::from_child(&self.driver), Signal::KILL);
        let _ = self.driver.wait();
    }
}
