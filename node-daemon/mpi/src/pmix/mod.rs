//! PMIx, through libpmix, which is loaded when the first rank connects.
//!
//! Ranks are given a port before any server exists, and libpmix chooses its own. So their connections are passed on.

mod callbacks;
mod library;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use rackem_supervisor::mpi::SERVER_NAME;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::OnceCell;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::timeout;

use self::callbacks::{Call, WILDCARD};
use self::library::{Library, Value};
use crate::world::World;

/// For a caller's first message.
const GREETING_BYTES: usize = 4 << 10;
const PATIENCE: Duration = Duration::from_secs(60);

pub async fn serve(world: Rc<World>, listener: TcpListener) -> anyhow::Result<()> {
    let server = Rc::new(OnceCell::new());
    loop {
        let mut caller = crate::accept(&listener).await;
        let server = server.clone();
        world.spawn(|world| async move {
            let Ok(Some(greeting)) = timeout(PATIENCE, greeting(&mut caller, &world.setup.name)).await else {
                return Ok(());
            };
            world.begin();
            let address = *server.get_or_init(|| start_serving(&world)).await;
            pass_on(&world, caller, &greeting, address).await
        });
    }
}

/// A rank's first message has the world's name, which strangers on the node do not know.
async fn greeting(caller: &mut TcpStream, name: &str) -> Option<Vec<u8>> {
    let mut said = Vec::with_capacity(GREETING_BYTES);
    while !said.windows(name.len()).any(|part| part == name.as_bytes()) {
        if said.len() >= GREETING_BYTES || caller.read_buf(&mut said).await.ok()? == 0 {
            return None;
        }
    }
    Some(said)
}

/// Gives the address on which the library listens.
async fn start_serving(world: &Rc<World>) -> SocketAddr {
    let calls = callbacks::listen();
    let (library, address) = match start(world) {
        Ok(started) => started,
        Err(error) => world.fail(error).await,
    };
    world.spawn(|world| answer_calls(world, calls));
    world.spawn(|world| answer_other_nodes(world, library));
    address
}

async fn pass_on(world: &World, mut rank: TcpStream, greeting: &[u8], address: SocketAddr) -> anyhow::Result<()> {
    let mut server = match TcpStream::connect(address).await.context("cannot reach libpmix") {
        Ok(server) => server,
        Err(error) => world.fail(error).await,
    };
    rank.set_nodelay(true)?;
    server.set_nodelay(true)?;
    server.write_all(greeting).await?;
    let _ = tokio::io::copy_bidirectional(&mut rank, &mut server).await;
    Ok(())
}

fn commas(ranks: &[u32]) -> String {
    Vec::from_iter(ranks.iter().map(u32::to_string)).join(",")
}

fn start(world: &World) -> anyhow::Result<(Library, SocketAddr)> {
    use Value::{Bool, Map, Number, Rank, Text};
    let (setup, size) = (&world.setup, world.places.len() as u32);
    let library = Library::load(&setup.library)?;
    std::fs::create_dir_all(&setup.folder).with_context(|| format!("cannot make {}", setup.folder))?;
    let node = world.names.get(setup.place as usize).context("this node is not in the step")?;
    library.init(&[
        ("pmix.srvr.tmpdir", Text(&setup.folder)),
        ("pmix.sys.tmpdir", Text(&setup.folder)),
        ("pmix.srv.nspace", Text(SERVER_NAME)),
        ("pmix.srv.rank", Rank(0)),
        ("pmix.hname", Text(node)),
    ])?;

    let mut by_node = vec![Vec::new(); world.names.len()];
    (0..).zip(&world.places).for_each(|(rank, place)| by_node[*place as usize].push(rank));
    let ranks = Vec::from_iter(by_node.iter().map(|ranks| commas(ranks))).join(";");
    let [node_map, rank_map] = library.maps(&world.names.join(","), &ranks)?;
    // From the two maps the library works out each rank's node and its place there.
    let facts = [
        ("pmix.jobid", Text(&setup.name)),
        ("pmix.job.size", Number(size)),
        ("pmix.univ.size", Number(size)),
        ("pmix.max.size", Number(size)),
        ("pmix.job.napps", Number(1)),
        ("pmix.appnum", Number(0)),
        ("pmix.num.nodes", Number(world.names.len() as u32)),
        ("pmix.local.size", Number(world.local.len() as u32)),
        ("pmix.lpeers", Text(&commas(&world.local))),
        ("pmix.tmpdir", Text(&setup.folder)),
        ("pmix.tdir.rmclean", Bool(true)),
        ("pmix.nmap", Map(node_map)),
        ("pmix.pmap", Map(rank_map)),
    ];
    library.register(&setup.name, &world.local, [setup.uid, setup.gid], &facts)?;
    let uri = library.uri(&setup.name, world.local[0])?;
    let address = uri.split_once("://").and_then(|(_, address)| address.parse().ok());
    Ok((library, address.with_context(|| format!("libpmix listens on {uri}, which is no address"))?))
}

async fn answer_calls(world: Rc<World>, mut calls: UnboundedReceiver<Call>) -> anyhow::Result<()> {
    while let Some(call) = calls.recv().await {
        world.spawn(|world| async move { answer(&world, call).await });
    }
    Ok(())
}

async fn answer(world: &World, call: Call) -> anyhow::Result<()> {
    match call {
        Call::Connected(rank) => {
            world.join(rank)?;
            world.supervisor.connected(rank).await;
        }
        Call::Finalized(rank, done) => {
            world.finalize(rank).await;
            done.complete();
        }
        Call::Abort { rank, status, message, done } => {
            world.abort(rank, status, &message).await;
            done.complete();
        }
        Call::Fence { ranks, data, reply } => {
            // Every node must name the fence alike, however its ranks listed the members.
            let ranks = if ranks.contains(&WILDCARD) { BTreeSet::new() } else { BTreeSet::from_iter(ranks) };
            let places = BTreeSet::from_iter(ranks.iter().filter_map(|rank| world.places.get(*rank as usize).copied()));
            let tag = ranks.iter().flat_map(|rank| rank.to_be_bytes()).collect();
            reply.complete(Some(world.gather(tag, places.into_iter().collect(), data).await?));
        }
        Call::Fetch { rank, reply } => {
            match world.places.get(rank as usize).filter(|place| **place != world.setup.place) {
                Some(&place) => reply.complete(world.link.fetch(place, rank).await),
                None => reply.complete(None),
            }
        }
    }
    Ok(())
}

async fn answer_other_nodes(world: Rc<World>, library: Library) -> anyhow::Result<()> {
    loop {
        let ask = world.link.next_ask().await;
        let published = library.published(&world.setup.name, ask.rank);
        world.spawn(|world| async move {
            world.link.answer(ask, published.await.ok().flatten());
            Ok(())
        });
    }
}
