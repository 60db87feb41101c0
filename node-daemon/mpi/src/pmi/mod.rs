//! PMI-1 and PMI-2, on the socket that each rank inherits.

mod store;
mod wire;

use std::rc::Rc;

use anyhow::Context;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use self::store::Store;
use self::wire::{Reply, Request, Version};
use crate::world::World;

const KEY_BYTES: usize = 64;
const VALUE_BYTES: usize = 1_024;

/// `sockets` are those of the local ranks, in order.
pub fn serve(world: &Rc<World>, sockets: Vec<UnixStream>) {
    let store = Rc::new(Store::new(world));
    for (&rank, socket) in world.local.iter().zip(sockets) {
        let store = store.clone();
        world.spawn(|world| async move {
            let mut socket = BufReader::new(socket);
            let session = Session { world: &world, store: &store, rank, version: Version::One };
            match session.run(&mut socket).await.with_context(|| format!("rank {rank}")) {
                Ok(()) => Ok(()),
                Err(error) => world.fail(error).await,
            }
        });
    }
}

struct Session<'a> {
    world: &'a World,
    store: &'a Store,
    rank: u32,
    version: Version,
}

impl Session<'_> {
    /// A shell may run one MPI program after another on the same socket.
    async fn run(mut self, socket: &mut BufReader<UnixStream>) -> anyhow::Result<()> {
        while let Some(request) = self.version.read(socket).await? {
            let version = self.version;
            let reply = match version {
                Version::One => self.answer_first(&request).await?,
                Version::Two => self.answer_second(&request).await?,
            };
            if let Some(reply) = reply
                && socket.write_all(version.write(&request, reply).as_bytes()).await.is_err()
            {
                break;
            }
        }
        Ok(())
    }

    fn put(&self, request: &Request) -> Option<(String, String)> {
        let (key, value) = (request.get("key")?, request.get("value")?);
        (key.len() <= KEY_BYTES && value.len() <= VALUE_BYTES).then(|| (key.into(), value.into()))
    }

    async fn answer_first(&mut self, request: &Request) -> anyhow::Result<Option<Reply>> {
        let (world, store, key) = (self.world, self.store, request.get("key").unwrap_or_default());
        let reply = Reply::new;
        Ok(Some(match request.command() {
            "init" => {
                world.join(self.rank)?;
                self.version = if request.get("pmi_version") == Some("2") { Version::Two } else { Version::One };
                let (major, minor) = if self.version == Version::Two { (2, 0) } else { (1, 1) };
                reply("response_to_init").with("pmi_version", major).with("pmi_subversion", minor)
            }
            "get_maxes" => {
                reply("maxes").with("kvsname_max", 256).with("keylen_max", KEY_BYTES).with("vallen_max", VALUE_BYTES)
            }
            "get_appnum" => reply("appnum").with("appnum", 0),
            "get_universe_size" => reply("universe_size").with("size", world.places.len()),
            "get_my_kvsname" => reply("my_kvsname").with("kvsname", &world.setup.name),
            "put" => reply("put_result").succeeds_if(self.put(request).map(|pair| store.put(pair)).is_some()),
            "get" => match store.get(key) {
                Some(value) => reply("get_result").with("value", value),
                None => reply("get_result").succeeds_if(false),
            },
            "barrier_in" => store.barrier(world).await.map(|()| reply("barrier_out"))?,
            "finalize" => {
                world.finalize(self.rank).await;
                reply("finalize_ack")
            }
            "abort" => {
                world
                    .abort(self.rank, request.get("exitcode").and_then(|code| code.parse().ok()).unwrap_or(1), "")
                    .await;
                return Ok(None);
            }
            // A spawn takes many lines, and ends with this one.
            "" if request.get("endcmd").is_none() => return Ok(None),
            "" => reply("spawn_result").succeeds_if(false),
            other => Reply::new(&format!("{}_result", other.trim_end_matches("_name"))).succeeds_if(false),
        }))
    }

    async fn answer_second(&mut self, request: &Request) -> anyhow::Result<Option<Reply>> {
        let (world, store, key) = (self.world, self.store, request.get("key").unwrap_or_default());
        let reply = Reply::new(&format!("{}-response", request.command()));
        let found = |reply: Reply, value: Option<String>| match value {
            Some(value) => reply.with("found", "TRUE").with("value", value),
            None => reply.with("found", "FALSE"),
        };
        Ok(Some(match request.command() {
            "fullinit" => {
                let reply = reply.with("pmi-version", 2).with("pmi-subversion", 0).with("appnum", 0);
                reply
                    .with("rank", self.rank)
                    .with("size", world.places.len())
                    .with("debugged", "FALSE")
                    .with("pmiverbose", "FALSE")
            }
            "job-getid" => reply.with("jobid", &world.setup.name),
            "kvs-put" => reply.succeeds_if(self.put(request).map(|pair| store.put(pair)).is_some()),
            "kvs-fence" => store.barrier(world).await.map(|()| reply)?,
            "kvs-get" | "info-getjobattr" => found(reply, store.get(key)),
            "info-putnodeattr" => reply.succeeds_if(self.put(request).map(|pair| store.put_on_node(pair)).is_some()),
            "info-getnodeattr" => found(reply, store.get_on_node(key, request.get("wait") == Some("TRUE")).await),
            "finalize" => {
                world.finalize(self.rank).await;
                self.version = Version::One;
                reply
            }
            "abort" => {
                world.abort(self.rank, 1, request.get("msg").unwrap_or_default()).await;
                return Ok(None);
            }
            _ => reply.succeeds_if(false),
        }))
    }
}
