//! A real kube-apiserver and its etcd, from `PATH`, on loopback.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use http::Method;

use super::server::{Server, USERS};

const PATIENCE: Duration = Duration::from_secs(120);

struct Daemon(Child);

impl Daemon {
    fn start(program: &str, flags: &str, folder: &Path) -> Daemon {
        let log = File::create(folder.join(format!("{program}.log"))).unwrap();
        let mut command = Command::new(program);
        command.args(flags.split_whitespace()).current_dir(folder).stdout(log.try_clone().unwrap()).stderr(log);
        Daemon(command.spawn().unwrap_or_else(|error| panic!("cannot run {program} from PATH: {error}")))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Real {
    /// First, so that they end before their folder is removed.
    daemons: [Daemon; 2],
    pub server: Server,
}

impl Real {
    pub async fn start() -> Real {
        let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [store, peer, port] = listeners.map(|listener| listener.local_addr().unwrap().port());
        let (folder, identity) =
            (tempfile::tempdir().unwrap(), rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
        let at = folder.path().to_owned();
        fs::write(at.join("cert.pem"), identity.cert.pem()).unwrap();
        fs::write(at.join("key.pem"), identity.signing_key.serialize_pem()).unwrap();
        let server = Server::new(format!("https://127.0.0.1:{port}"), Some(&at.join("cert.pem")), folder);
        let group = |user| if user == "admin" { "system:masters" } else { "tested" };
        let tokens = USERS.map(|user| format!("{},{user},{user},{}\n", server.token(user), group(user)));
        fs::write(at.join("tokens.csv"), tokens.concat()).unwrap();

        let [store, peer] = [store, peer].map(|port| format!("http://127.0.0.1:{port}"));
        let etcd = format!(
            "--data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peer}
             --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
        );
        let api = format!(
            "--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
             --endpoint-reconciler-type=none --tls-cert-file=cert.pem --tls-private-key-file=key.pem
             --token-auth-file=tokens.csv --authorization-mode=RBAC --service-account-key-file=cert.pem
             --service-account-signing-key-file=key.pem --service-account-issuer=https://127.0.0.1
             --service-cluster-ip-range=10.0.0.0/24 --disable-admission-plugins=ServiceAccount"
        );
        let daemons = [Daemon::start("etcd", &etcd, &at), Daemon::start("kube-apiserver", &api, &at)];
        let mut real = Real { daemons, server };
        real.wait_for("/readyz").await;
        real
    }

    /// Until `path` can be read.
    pub async fn wait_for(&mut self, path: &str) {
        let started = Instant::now();
        while let Err(error) = self.server.call(Method::GET, path, None).await {
            if started.elapsed() > PATIENCE
                || self.daemons.iter_mut().any(|daemon| daemon.0.try_wait().unwrap().is_some())
            {
                let logs = ["etcd.log", "kube-apiserver.log"]
                    .map(|log| fs::read_to_string(self.server.folder.path().join(log)).unwrap());
                panic!("{error}\n{}", logs.concat());
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}
