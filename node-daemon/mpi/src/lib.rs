//! The servers through which a step's MPI ranks find each other. A supervisor starts them as the job's user.
//!
//! - Each node of a step has a server, which speaks [`pmi`] itself and [`pmix`] through libpmix.
//! - The attempt's first node has a [`hub`], through which the servers exchange what their ranks publish.

mod hub;
mod link;
mod pmi;
mod pmix;
mod supervisor;
mod world;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use rackem_proto::node::{MpiSetup, MpiWorld};
use rackem_supervisor::frames;
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::LocalSet;

use self::supervisor::Supervisor;
use self::world::World;

/// The body of a server or a hub. Its standard input says which, and it ends when that closes.
pub fn serve() -> anyhow::Result<()> {
    let mut line = UnixStream::from(frames::take_stdin()?);
    let MpiSetup { secret, world } = frames::receive_blocking(&mut line).context("only a supervisor starts this")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = LocalSet::new().block_on(&runtime, async {
        // Ranks may finalize in the grace that follows it.
        drop(signal(SignalKind::terminate())?);
        let listener = std::net::TcpListener::from(receive(&line)?);
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        match world {
            Some(world) => serve_ranks(line, listener, secret, world).await,
            None => {
                let supervisor = Supervisor::new(line)?;
                tokio::select! {
                    () = supervisor.until_gone() => Ok(()),
                    never = hub::run(listener, secret) => match never {},
                }
            }
        }
    });
    runtime.shutdown_background();
    outcome
}

fn receive(line: &UnixStream) -> anyhow::Result<OwnedFd> {
    frames::receive_file(line)?.context("the supervisor has sent no socket")
}

/// It sits out errors, such as a want of descriptors, which a stranger's calls can cause.
async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((caller, _)) => return caller,
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn serve_ranks(line: UnixStream, listener: TcpListener, secret: Vec<u8>, setup: MpiWorld) -> anyhow::Result<()> {
    let places = setup.ranks.as_ref().context("the world has no ranks")?.places();
    let local = places.iter().filter(|place| **place == setup.place);
    let sockets = local.map(|_| Ok(frames::into_async(receive(&line)?.into())?)).collect::<anyhow::Result<_>>()?;
    let world = Rc::new(World::new(setup, places, Supervisor::new(line)?)?);
    world.spawn(|world| async move { world.form(&secret).await });
    pmi::serve(&world, sockets);
    world.spawn(|world| pmix::serve(world, listener));
    world.supervisor.until_gone().await;
    Ok(())
}
