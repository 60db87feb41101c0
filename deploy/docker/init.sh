# The `init` service of compose.yaml. Each folder of /volumes is a controller's volume or a tray's.
set -eu
# Only once: a controller that has lost its volume must join anew, and never start again from its first folder.
[ ! -e founded ] || exit 0

trays=$(cd /volumes && echo r*)
rackem cluster init --dir cluster --user rackem --nodes "$trays" --controller c1=c1 --controller c2=c2 --controller c3=c3

for tray in $trays; do
    mkdir -p "/volumes/$tray/node"
    cp -a "cluster/nodes/$tray/." "/volumes/$tray/node"
    cat >>"/volumes/$tray/node/node.toml" <<TOML
block = "${tray%t*}"
cpus = 144
memory = "960G"
unenforced = true
run_as_self = true
made_up.gpus = 4
paths.kernel_log = "/dev/null"
TOML
done
for controller in cluster/controllers/*; do
    mkdir -p "/volumes/${controller##*/}/controller"
    cp -a "$controller/." "/volumes/${controller##*/}/controller"
done
chown -R rackem: . /volumes
touch founded
rm -r cluster/controllers cluster/nodes
