//! On an attempt's first node: the port on which its MPI servers meet, and the process that serves it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rackem_proto::node as pb;

use super::{Background, HUB_PORT_OFFSET, derive, hand_over, watched};
use crate::supervise::{Event, WATCH_INTERVAL};
use crate::task::stage::Stage;
use crate::{frames, helpers};

pub struct Hub {
    listener: TcpListener,
    pid: Option<i32>,
    /// First the watch for a call, and then the line to the process.
    background: Option<Background>,
}

impl Hub {
    /// Takes the port that goes with this `MASTER_PORT`.
    pub fn bind(launch: &pb::Launch, master_port: u32) -> io::Result<Hub> {
        let is_v6 = launch.master_address.parse::<Ipv6Addr>().is_ok();
        let any = if is_v6 { IpAddr::from(Ipv6Addr::UNSPECIFIED) } else { Ipv4Addr::UNSPECIFIED.into() };
        let listener = TcpListener::bind((any, (master_port + HUB_PORT_OFFSET) as u16))?;
        rustix::net::listen(&listener, i32::MAX)?;
        Ok(Hub { listener, pid: None, background: None })
    }

    /// The first call after the pause brings [`Event::HubCalled`].
    pub fn watch(&mut self, stage: &Stage, pause: Duration) {
        let (listener, events) = (self.listener.try_clone(), stage.events.clone());
        self.background = Some(Background::spawn(async move {
            tokio::time::sleep(pause).await;
            watched(listener?)?.readable().await?;
            events.send(Event::HubCalled).await.map_err(|_| io::Error::other("the attempt has ended"))
        }));
    }

    pub fn serve(&mut self, stage: &Stage) {
        if let Err(error) = self.start(stage) {
            tracing::error!("cannot start MPI's hub: {error:#}");
            self.watch(stage, WATCH_INTERVAL);
        }
    }

    fn start(&mut self, stage: &Stage) -> anyhow::Result<()> {
        let ((ours, theirs), listener) = (UnixStream::pair()?, self.listener.try_clone()?);
        let mut line = frames::into_async(ours)?;
        let setup = pb::MpiSetup { secret: derive(&stage.launch, "hub"), world: None };
        self.pid = Some(helpers::start_mpi(stage, None, None, theirs.into())?);
        self.background = Some(Background::spawn(async move {
            hand_over(&mut line, &setup, vec![listener.into()]).await?;
            std::future::pending::<io::Result<()>>().await
        }));
        Ok(())
    }

    /// If the process was the hub's, another serves later steps.
    pub fn reaped(&mut self, stage: &Stage, pid: i32) {
        if self.pid.take_if(|own| *own == pid).is_some() {
            self.watch(stage, WATCH_INTERVAL);
        }
    }
}
