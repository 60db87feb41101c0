//! The chart, installed by Helm on a real API server. There is no kubelet, so the tests run the pods' commands.

#[path = "../../../../topology/discovery/tests/discovery/kubernetes/real.rs"]
mod real;
#[path = "../../../../topology/discovery/tests/discovery/kubernetes/server.rs"]
#[expect(dead_code, reason = "discovery's own tests use the rest")]
mod server;

use std::fs;
use std::process::{Command, Stdio};

use http::Method;
use serde_json::{Value, json};

use self::real::Real;
use self::server::NODES;
use super::docker::*;
use crate::harness::*;

const PAGE: &str = "docs/operator/deploy.md";
const OWN: &str = "/api/v1/namespaces/rackem";
const PUBLISH_EVERYWHERE: &str = r#"
provider = "dra"
publish = ["k8s", "nfd", "slinky"]
[engines.nfd]
namespace = "nfd"
[engines.slinky]
namespace = "slurm"
plugin = "topology/block"
podSelector = {app = "slurmd"}
topology_configmap_name = "topology"
topologyConfigPath = "topology.conf"
"#;

struct Kubernetes {
    real: Real,
    runtime: tokio::runtime::Runtime,
}

impl Kubernetes {
    fn start() -> Kubernetes {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Kubernetes { real: runtime.block_on(Real::start()), runtime }
    }

    fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value, String> {
        Ok(self.runtime.block_on(self.real.server.call(method, path, body))?.parse().unwrap())
    }

    fn get(&self, path: &str) -> Option<Value> {
        self.call(Method::GET, path, None).ok()
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        self.call(Method::POST, path, Some(&body)).unwrap()
    }

    /// A custom kind, with no schema.
    fn define(&mut self, group: &str, version: &str, kind: &str) {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let spec = json!({
            "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        });
        let definition = json!({"metadata": {"name": format!("{plural}.{group}")}, "spec": spec});
        self.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition);
        self.runtime.block_on(self.real.wait_for(&format!("/apis/{group}/{version}/{plural}")));
    }

    /// The names of the objects in a collection that a LabelSelector finds. Its expressions are `DoesNotExist`.
    fn selected(&self, collection: &str, selector: &Value) -> Vec<String> {
        let labels = selector["matchLabels"].as_object().unwrap().iter();
        let labels = labels.map(|(key, value)| format!("{key}%3D{}", value.as_str().unwrap()));
        let absent = selector["matchExpressions"].as_array().into_iter().flatten();
        let absent = absent.map(|expression| format!("!{}", expression["key"].as_str().unwrap()));
        let found = self.get(&format!("{collection}?labelSelector={}", Vec::from_iter(labels.chain(absent)).join(",")));
        let items = found.unwrap()["items"].take();
        items.as_array().unwrap().iter().map(|item| item["metadata"]["name"].as_str().unwrap().into()).collect()
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.real.server.folder.path().join(name)
    }

    /// In a folder that has `deploy/`.
    fn shell(&self, script: &str) -> Ran {
        let mut shell = Command::new("bash");
        shell.args(["-eo", "pipefail", "-c", script]).current_dir(self.path("")).env("HOME", self.path(""));
        Ran::of(shell.env("KUBECONFIG", self.path("kubeconfig")))
    }

    fn discover(&self, settings: &str) -> Ran {
        fs::write(self.path("discovery.toml"), settings).unwrap();
        self.shell(&block_with(PAGE, "topology.discovery="))
    }

    /// The server checks a pod more strictly than a template, and against the namespace's security standard.
    fn pod(&self, part: &str) -> Value {
        let set = self.get(&format!("/apis/apps/v1/namespaces/rackem/statefulsets/rackem-{part}")).unwrap();
        let mut pod = set["spec"]["template"].clone();
        pod["metadata"]["name"] = part.into();
        let claim = json!({"name": "data", "persistentVolumeClaim": {"claimName": "data"}});
        pod["spec"]["volumes"].as_array_mut().unwrap().push(claim);
        self.post(&format!("{OWN}/pods?dryRun=All"), pod)
    }

    fn settings(&self, part: &str) -> String {
        self.get(&format!("{OWN}/configmaps/rackem-{part}")).unwrap()["data"]["discovery.toml"].as_str().unwrap().into()
    }

    /// `what` is a verb, a resource, and perhaps a namespace and a name.
    fn allows(&self, part: &str, what: &str) -> bool {
        let words = Vec::from_iter(what.split(' ').chain(["", ""]));
        let (resource, subresource) = words[1].split_once('/').unwrap_or((words[1], ""));
        let attributes = json!({
            "verb": words[0], "resource": resource, "subresource": subresource, "namespace": words[2], "name": words[3],
        });
        let spec =
            json!({"user": format!("system:serviceaccount:rackem:rackem-{part}"), "resourceAttributes": attributes});
        self.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", json!({"spec": spec}))["status"]["allowed"]
            == true
    }

    #[track_caller]
    fn grants(&self, part: &str, allowed: &[&str], denied: &[&str]) {
        for (list, wanted) in [(allowed, true), (denied, false)] {
            list.iter().for_each(|what| until(what, || (self.allows(part, what) == wanted).then_some(())));
        }
    }
}

fn command_of(container: &Value) -> Vec<String> {
    let words = ["command", "args"].into_iter().flat_map(|key| container[key].as_array().into_iter().flatten());
    words.map(|word| word.as_str().unwrap().into()).collect()
}

fn add_a_tray(cluster: &mut Kubernetes) {
    for kind in ["NodeFeature", "NodeFeatureGroup"] {
        cluster.define("nfd.k8s-sigs.io", "v1alpha1", kind);
    }
    cluster.post(NODES, json!({"metadata": {"name": "n1", "labels": {"nvidia.com/gpu.clique": "first.1"}}}));
    let (pods, labels) = ("/api/v1/namespaces/slurm/pods", json!({"app": "slurmd", "slurm.node.name": "n1"}));
    let spec = json!({"nodeName": "n1", "containers": [{"name": "main", "image": "none"}]});
    cluster.post(pods, json!({"metadata": {"name": "slurmd", "labels": labels}, "spec": spec}));
    let running = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    cluster.call(Method::PATCH, &format!("{pods}/slurmd/status"), Some(&running)).unwrap();
}

fn the_topology_service_publishes_as_its_service_account(cluster: &Kubernetes) {
    cluster.discover(PUBLISH_EVERYWHERE).ok();
    let denied = ["delete nodes", "get secrets slurm", "patch configmaps slurm other", "create pods/exec slurm"];
    cluster.grants("topology", &["patch nodes", "patch configmaps slurm topology"], &denied);
    cluster.grants("controller", &[], &["list nodes"]);

    let pod = cluster.pod("topology");
    assert_eq!(pod["spec"]["automountServiceAccountToken"], true);
    let account = pod["spec"]["serviceAccountName"].as_str().unwrap();
    let issued = cluster.post(&format!("{OWN}/serviceaccounts/{account}/token"), json!({"spec": {}}));
    let admin = fs::read_to_string(cluster.path("kubeconfig")).unwrap();
    let own = admin.replace(&cluster.real.server.token("admin"), issued["status"]["token"].as_str().unwrap());
    fs::write(cluster.path("account"), own).unwrap();
    fs::create_dir_all(cluster.path("pod/etc/rackem")).unwrap();
    fs::write(cluster.path("pod/etc/rackem/discovery.toml"), cluster.settings("topology")).unwrap();
    let words = command_of(&pod["spec"]["containers"][0]).into_iter().skip(1).map(|word| word.replace("=/", "=pod/"));
    let mut serve = Command::new(BINARY);
    serve.args(words).arg("--listen=127.0.0.1:0").current_dir(cluster.path("")).stdout(Stdio::null());
    let _service = Running(serve.env("KUBECONFIG", cluster.path("account")).spawn().unwrap());

    let nfd = "/apis/nfd.k8s-sigs.io/v1alpha1/namespaces/nfd/nodefeaturegroups";
    let says = |path: &str, text: &str| cluster.get(path).is_some_and(|found| found.to_string().contains(text));
    let await_domain = |domain: &str| {
        let label = format!("\"accelerator.topograph.run/domain\":\"{domain}\"");
        until(&label, || says(&format!("{NODES}/n1"), &label).then_some(()));
        for path in [nfd, "/api/v1/namespaces/slurm/configmaps/topology"] {
            until(path, || says(path, domain).then_some(()));
        }
    };
    await_domain("first.1");
    // Only a watch can bring this before the test gives up.
    let moved = json!({"metadata": {"labels": {"nvidia.com/gpu.clique": "second.1"}}});
    cluster.call(Method::PATCH, &format!("{NODES}/n1"), Some(&moved)).unwrap();
    await_domain("second.1");
    until("the old group is deleted", || (!says(nfd, "first.1")).then_some(()));
}

fn permissions_follow_the_settings(cluster: &Kubernetes) {
    cluster.discover("provider = 'infiniband-k8s'\n[providers.infiniband-k8s]\nnamespace = 'nfd'").ok();
    let allowed = ["watch nodes", "list pods nfd", "create pods/exec nfd"];
    cluster.grants("topology", &allowed, &["patch nodes", "list pods slurm"]);
    cluster.discover("publish = ['slinky']").fails(1, "`namespace` in [engines.slinky]");
    cluster.discover("provider = dra").fails(1, "topology.discovery is not TOML");
    cluster.shell("helm template deploy/helm/rackem").fails(1, "image.repository");
    cluster.shell("helm template deploy/helm/rackem --set image.repository=r,controller.replica=5").fails(1, "replica");
}

fn each_pod_is_scraped_once_and_only_clients_are_admitted(cluster: &Kubernetes) {
    fs::write(cluster.path("watched.yaml"), &blocks(PAGE, "yaml")[0]).unwrap();
    let topology = "topology.serviceMonitor.enabled=true,topology.serviceMonitor.secret=own,\
        topology.networkPolicy.enabled=true,topology.networkPolicy.egress[0].ports[0].port=443";
    cluster.shell(&format!("{} --set '{topology}'", block_with(PAGE, "watched.yaml").trim())).ok();
    let spec = |api: &str, plural: &str, part: &str| {
        cluster.get(&format!("/apis/{api}/v1/namespaces/rackem/{plural}/rackem-{part}")).unwrap()["spec"].take()
    };
    let sets = "/apis/apps/v1/namespaces/rackem/statefulsets";
    let server_names = [rackem_proto::dial::CONTROLLER_NAME, "rackem-topology.rackem.svc"];
    for (part, server_name) in ["controller", "topology"].into_iter().zip(server_names) {
        let (monitor, name) = (spec("monitoring.coreos.com", "servicemonitors", part), format!("rackem-{part}"));
        assert_eq!(cluster.selected(&format!("{OWN}/services"), &monitor["selector"]), [&*name]);
        let (endpoint, service) = (&monitor["endpoints"][0], cluster.get(&format!("{OWN}/services/{name}")).unwrap());
        assert!(service["spec"]["ports"].as_array().unwrap().iter().any(|port| port["name"] == endpoint["port"]));
        assert_eq!(endpoint["tlsConfig"]["serverName"], server_name);
        let policy = spec("networking.k8s.io", "networkpolicies", part);
        assert_eq!(cluster.selected(sets, &policy["podSelector"]), [name]);
        assert_eq!(policy["policyTypes"].as_array().unwrap().contains(&json!("Egress")), part == "topology");
    }
    let ingress = spec("networking.k8s.io", "networkpolicies", "controller")["ingress"].take();
    let (calls, raft) = (&ingress[0], &ingress[1]);
    assert_eq!(cluster.selected(sets, &calls["from"][0]["podSelector"]), ["rackem-controller", "rackem-topology"]);
    assert_eq!([&calls["from"][1]["ipBlock"]["cidr"], &raft["ports"][0]["port"]], ["10.8.0.0/16", "raft"]);
    assert_eq!(cluster.selected(sets, &raft["from"][0]["podSelector"]), ["rackem-controller"]);
    let unnamed = "helm template deploy/helm/rackem --set image.repository=r,controller.serviceMonitor.enabled=true";
    cluster.shell(unnamed).fails(1, "controller.serviceMonitor.secret");
}

struct Image(String);

impl Drop for Image {
    fn drop(&mut self) {
        Ran::of(&mut docker(&format!("rmi {}", self.0)));
    }
}

/// Docker stands in for the kubelet and for the Services' names.
fn the_controllers_form_a_cluster(cluster: &Kubernetes) {
    let (checkout, image) = (checkout(), Image(unique_name()));
    let build = format!("build -f deploy/docker/Dockerfile --build-arg BASE={} -t {} .", *BASE, image.0);
    Ran::of(docker(&build).current_dir(&checkout)).ok();
    let (network, spec) = (Network::create(), &cluster.pod("controller")["spec"]);
    let (at, user) = (checkout.path().display(), &spec["securityContext"]["runAsUser"]);
    fs::create_dir(checkout.path().join("settings")).unwrap();
    fs::write(checkout.path().join("settings/discovery.toml"), cluster.settings("controller")).unwrap();
    let run = |pod: &str, container: &Value| {
        let service = cluster.get(&format!("{OWN}/services/{pod}")).unwrap();
        assert_eq!(service["spec"]["selector"]["statefulset.kubernetes.io/pod-name"], pod);
        let options = format!(
            "--name {} --hostname {pod} --network-alias {pod}.rackem.svc {} --user {user} --read-only --cap-drop ALL
             -v {at}/{pod}:/var/lib/rackem -v {at}/settings:/etc/rackem:ro --workdir {} --entrypoint=",
            network.container(&format!("{pod}-{}", container["name"].as_str().unwrap())),
            network.options(),
            container["workingDir"].as_str().unwrap(),
        );
        Ran::of(docker(&format!("run --detach {options} {}", image.0)).args(command_of(container))).ok();
    };
    let create = |pod: &str| {
        fs::create_dir(checkout.path().join(pod)).unwrap();
        std::os::unix::fs::chown(checkout.path().join(pod), user.as_u64().map(|uid| uid as u32), None).unwrap();
        run(pod, &spec["initContainers"][0]);
    };
    let start = |pod: &str| {
        assert_eq!(Ran::of(&mut docker(&format!("wait {}-wait", network.container(pod)))).ok(), "0\n");
        run(pod, &spec["containers"][0]);
    };
    let functions = format!(
        r#"cd {at}
        rackem() {{ docker run --rm {} --user 0 -v {at}:/work -w /work -e RACKEM_CONFIG=cluster/client.toml -e RACKEM_RETRY_FOR=120s {} "$@"; }}
        kubectl() {{ [ "$1 $2 $3 $4 $6 $8" = "-n rackem exec -i -c --" ]; docker exec -i "{}-$5-$7" "${{@:9}}"; }}"#,
        network.options(),
        image.0,
        network.0
    );
    let operate = |script: &str| cluster.shell(&format!("{functions}\n{script}")).ok();
    let await_voters = || {
        until("all three vote", || {
            let status: Value = operate("rackem cluster status --json").parse().unwrap();
            let votes = |one: &&Value| one["role"] == "leader" || one["role"] == "follower";
            (status["controllers"].as_array()?.iter().filter(votes).count() == 3).then_some(())
        })
    };

    let pods = [0, 1, 2].map(|number| format!("rackem-controller-{number}"));
    pods.iter().for_each(|pod| create(pod));
    operate(&block_with(PAGE, "cluster init"));
    pods.iter().for_each(|pod| start(pod));
    await_voters();

    operate(&format!("docker rm --force {0}-wait {0}-controller; rm -r {1}", network.container(&pods[1]), pods[1]));
    create(&pods[1]);
    operate(&block_with(PAGE, "cluster add"));
    start(&pods[1]);
    await_voters();
}

#[test]
#[ignore = "needs helm, kube-apiserver, etcd, root, Docker and mmdebstrap"]
fn the_chart_installs_and_its_pods_commands_work() {
    let mut cluster = Kubernetes::start();
    std::os::unix::fs::symlink(source("deploy"), cluster.path("deploy")).unwrap();
    let restricted = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    for (name, labels) in [("rackem", restricted), ("slurm", json!({})), ("nfd", json!({}))] {
        cluster.post("/api/v1/namespaces", json!({"metadata": {"name": name, "labels": labels}}));
    }
    cluster.shell("helm lint --strict deploy/helm/rackem --set image.repository=r,topology.enabled=true").ok();
    cluster.shell(&block_with(PAGE, "helm install")).ok();
    let version = cluster.pod("controller")["spec"]["containers"][0]["image"].clone();
    assert!(version.as_str().unwrap().ends_with(concat!(":", env!("CARGO_PKG_VERSION"))), "{version}");

    cluster.define("monitoring.coreos.com", "v1", "ServiceMonitor");
    add_a_tray(&mut cluster);
    the_topology_service_publishes_as_its_service_account(&cluster);
    permissions_follow_the_settings(&cluster);
    each_pod_is_scraped_once_and_only_clients_are_admitted(&cluster);
    the_controllers_form_a_cluster(&cluster);
}
