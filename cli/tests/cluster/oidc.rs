//! Logging in through OpenID Connect, with Glewlwyd as the provider.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use rackem_setup::settings::Settings;
use serde_json::{Value, json};

use crate::browser::Browser;
use crate::harness::*;
use crate::web::session_of;

const CONTROLLERS: [&str; 3] = ["c1", "c2", "c3"];

struct Provider<'a> {
    cluster: &'a Cluster,
    port: u16,
}

impl Provider<'_> {
    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/fixtures/glewlwyd"));
        command.arg(self.port.to_string()).args(words.split(' ')).current_dir(self.cluster.path(""));
        command.env("CA", self.cluster.path("dev/ca.pem"));
        command
    }

    /// It borrows a controller's certificate, which the browser trusts.
    fn serve(&self) -> Running {
        let log = File::create(self.cluster.path("dev/logs/glewlwyd.log")).unwrap();
        let mut command = self.command("serve dev/controllers/c1/cert.pem dev/controllers/c1/key.pem");
        let mut running = Running(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        until("the provider listens", || {
            assert!(running.0.try_wait().unwrap().is_none());
            TcpStream::connect(("127.0.0.1", self.port)).ok()
        });
        running
    }

    #[track_caller]
    fn run(&self, words: &str) {
        Ran::of(&mut self.command(words)).ok();
    }

    /// Runs `rackem login` on the laptop, and approves it as `user` after `meanwhile`.
    fn log_in(&self, user: &str, meanwhile: impl FnOnce()) -> Ran {
        let cluster = self.cluster;
        let mut command = cluster.at_home("laptop", cluster.command("login"));
        let mut login = Running(command.stderr(File::create(cluster.path("said")).unwrap()).spawn().unwrap());
        let said = cluster.lines("said", 1);
        let (_, code) = said.trim().split_once("confirm the code ").unwrap_or_else(|| panic!("{said}"));
        meanwhile();
        self.run(&format!("approve {user} {code}"));
        let status = until("the login ends", || login.0.try_wait().unwrap()).code().unwrap();
        Ran { status, stdout: String::new(), stderr: cluster.read("said") }
    }
}

fn configure(cluster: &Cluster, controller: &str, port: u16) {
    let folder = format!("dev/controllers/{controller}");
    let file = format!("{folder}/controller.toml");
    let oidc = format!(
        "[oidc]\nissuer = 'https://127.0.0.1:{port}/api/oidc'\nclient_id = 'rackem'\nclient_secret_file = 'oidc-secret'\n\
         ca_file = 'ca.pem'\nname = 'the lab'\nuser_claim = 'unix_name'\ngroups = ['gpu']\n"
    );
    cluster.write(&file, &format!("{}\n{oidc}", cluster.read(&file)));
    cluster.write(&format!("{folder}/oidc-secret"), "the-clients-secret\n");
    cluster.kill(controller);
    cluster.restart(controller);
}

fn give_laptop_the_endpoints(cluster: &Cluster) {
    fs::create_dir_all(cluster.path("laptop/.config/rackem")).unwrap();
    // As after a rotation, it leads to the controllers and is not the cluster's present CA.
    let earlier = rackem_setup::pki::Authority::create("earlier").unwrap().certificate;
    cluster.write("laptop/.config/rackem/ca.pem", &format!("{earlier}{}", cluster.read("dev/ca.pem")));
    let text = format!("endpoints = {:?}\nca = 'ca.pem'\n", cluster.config().endpoints);
    cluster.write("laptop/.config/rackem/endpoints.toml", &text);
}

fn on_laptop(cluster: &Cluster, words: &str) -> Ran {
    Ran::of(&mut cluster.at_home("laptop", cluster.command(words)))
}

/// Does what Glewlwyd's own login page does for ada, who has already agreed to this client.
fn sign_in_at_provider(browser: &Browser) {
    until("the browser is at the provider", || (browser.value("location.pathname") == "/login.html").then_some(()));
    let status = browser.value(
        "fetch('/api/auth', {method: 'POST', headers: {'content-type': 'application/json'}, \
         body: JSON.stringify({username: 'ada', password: 'password'})}).then((answer) => answer.status)",
    );
    assert_eq!(status, 200);
    let back = browser.value("new URLSearchParams(location.search).get('callback_url')");
    browser.open(&format!("{}&g_continue", back.as_str().unwrap()));
}

#[test]
#[ignore = "needs Glewlwyd and Chromium"]
fn people_log_in_through_a_provider_on_a_laptop_and_on_the_page() {
    let cluster = Cluster::start("--controllers 3 --trays 1", "");
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let provider = Provider { cluster: &cluster, port };
    let serving = provider.serve();
    CONTROLLERS.into_iter().for_each(|name| configure(&cluster, name, port));
    // It is killed and restarted below, so it serves the page as a follower.
    let first_leader = cluster.leader();
    let page = format!("{}/", cluster.https(&first_leader, "").url);
    provider.run(&format!("set-up {page}"));
    give_laptop_the_endpoints(&cluster);
    let doctor = || cluster.rackem("doctor --dir dev/controllers/c1").stdout;
    assert!(doctor().contains("the lab answers, and knows this client"), "{}", doctor());
    for (file, right, wrong, advice) in [
        ("oidc-secret", "the-clients-secret", "another-secret", "`client_id`"),
        ("controller.toml", "ca_file = 'ca.pem'", "", "oidc.ca_file"),
    ] {
        let file = format!("dev/controllers/c1/{file}");
        let before = cluster.read(&file);
        cluster.write(&file, &before.replace(right, wrong));
        let said = doctor();
        let has_failed = said.lines().any(|line| line.contains("FAILED") && line.contains("identity provider"));
        assert!(has_failed && said.contains(advice), "{said}");
        cluster.write(&file, &before);
    }

    provider.log_in("bo", || ()).fails(1, "bo is in no group that may log in");
    provider.log_in("ada", || cluster.kill(&first_leader)).ok();
    cluster.restart(&first_leader);
    let me: Value = serde_json::from_str(&on_laptop(&cluster, "whoami --json").ok()).unwrap();
    assert_eq!(json!([me["user"], me["role"], me["token"]["from_oidc"]]), json!(["ada", "user", true]));
    assert!(cluster.rackem("audit").ok().contains("through OpenID Connect"));
    assert_eq!(cluster.read("laptop/.config/rackem/login-ca.pem"), cluster.read("dev/ca.pem"));
    on_laptop(&cluster, "login --quiet").ok();
    on_laptop(&cluster, "logout").ok();
    assert!(!cluster.rackem("token list").ok().contains(me["token"]["id"].as_str().unwrap()));

    // The leader has seen the old key.
    provider.run("new-key");
    let browser = Browser::start(&cluster);
    browser.open(&format!("{page}?code=theirs&state=theirs"));
    browser.sees("#refusal", "it did not begin in this tab");
    browser.open(&format!("{page}#/queue"));
    browser.sees("#oidc", "Sign in with the lab");
    browser.click("#oidc");
    sign_in_at_provider(&browser);
    browser.sees("#sign-out", "Sign out");
    assert_eq!(browser.value("location.href"), format!("{page}#/queue"));
    let pass = browser.value("sessionStorage.token");
    assert!(pass.as_str().unwrap().starts_with("rackem_session_"), "{pass}");
    let with_pass = cluster.https(&first_leader, pass.as_str().unwrap());
    assert_eq!(with_pass.call_as_bearer("GET /web/v1/queue", "").0, 200);

    // Signing out revokes the token that the page's login made.
    let tokens_of_ada = || cluster.rackem("token list").ok().lines().filter(|line| line.contains("ada")).count();
    let before = tokens_of_ada();
    assert_eq!(with_pass.call_with_json("POST /web/v1/sign-out", "{}").0, 204);
    assert_eq!(tokens_of_ada(), before - 1);

    // It leaves a laptop's token alone.
    provider.log_in("ada", || ()).ok();
    let session = || {
        let address = on_laptop(&cluster, "web").ok();
        cluster.https(&first_leader, &session_of(&cluster, address.trim().split_once("/#token=").unwrap().1))
    };
    assert_eq!(session().call_with_json("POST /web/v1/sign-out", "{}").0, 204);
    let with_pass = session();

    let anyone = cluster.https(&first_leader, "");
    let finish = |verifier: &str| json!({"code": "x", "code_verifier": verifier, "redirect_uri": page}).to_string();
    for (body, status, cause) in [
        (finish("short"), 403, "43 to 128 bytes"),
        (finish(&"v".repeat(43)), 403, "the identity provider answered"),
        (finish(&"v".repeat(17 << 10)), 400, "at most 16 KiB"),
    ] {
        let (found, answer) = anyone.call("POST /web/oidc/finish", &body);
        assert!(found == status && answer.contains(cause), "{found} {answer}");
    }

    cluster.rackem("user disable ada").ok();
    assert_eq!(with_pass.call_as_bearer("GET /web/v1/queue", "").0, 401);
    provider.log_in("ada", || ()).fails(1, "the user ada is disabled");
    drop(serving);
    on_laptop(&cluster, "login --oidc").fails(1, "the identity provider does not answer");
    assert!(doctor().contains("the identity provider does not answer"), "{}", doctor());
}

#[test]
fn a_login_says_what_is_not_set_up() {
    let cluster = Cluster::start("--trays 1", "");
    on_laptop(&cluster, "login --oidc").fails(2, "endpoints.toml");
    on_laptop(&cluster, "login").fails(1, "endpoints.toml");
    give_laptop_the_endpoints(&cluster);
    assert!(on_laptop(&cluster, "jobs").stderr.contains("not logged in: run `rackem login`"));
    on_laptop(&cluster, "login").fails(1, "the leader has no [oidc]");
    on_laptop(&cluster, "login --quiet").fails(1, "with a browser at hand");
    assert_eq!(cluster.https("c1", "").call("GET /web/oidc/provider", ""), (200, r#"{"name":null}"#.to_owned()));
}

#[test]
fn the_manuals_files_are_read() {
    let folder = tempfile::tempdir().unwrap();
    let files = blocks("docs/operator/oidc.md", "toml");
    let listen = "[listen]\napi = '127.0.0.1:1'\npeer = '127.0.0.1:2'\nhttp = '127.0.0.1:3'\n";
    fs::write(folder.path().join("controller.toml"), format!("{listen}{}", files[0])).unwrap();
    let settings = Settings::load(folder.path()).unwrap();
    let oidc = settings.oidc.as_ref().unwrap();
    assert_eq!([oidc.name(), oidc.scope()], ["id.example.org", "openid email"]);
    settings.save(folder.path()).unwrap();
    assert_eq!(Settings::load(folder.path()).unwrap(), settings);

    let endpoints = folder.path().join("endpoints.toml");
    fs::write(&endpoints, &files[1]).unwrap();
    assert_eq!(
        rackem_client::Config::load_endpoints(&endpoints, String::new()).unwrap().ca,
        folder.path().join("ca.pem")
    );
}
