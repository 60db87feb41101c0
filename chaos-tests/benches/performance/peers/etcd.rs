//! Three etcd members at their defaults, and the two calls that the benchmarks make.

use std::time::Duration;

use anyhow::{Context, Result};
use tempfile::TempDir;
use tokio::process::Command;
use tonic::transport::{Channel, Endpoint};

use super::Replicated;
use crate::cluster::CONNECTIONS;
use crate::jobs::{CALLERS, Extent, drive};
use crate::processes::{Daemon, scratch, until};

/// About the size of a submission in rackem's log.
const VALUE_BYTES: usize = 256;

#[derive(Clone, prost::Message)]
struct Put {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    value: Vec<u8>,
}

#[derive(Clone, prost::Message)]
struct Header {
    #[prost(uint64, tag = "2")]
    member_id: u64,
}

#[derive(Clone, prost::Message)]
struct Status {
    #[prost(message, tag = "1")]
    header: Option<Header>,
    #[prost(uint64, tag = "4")]
    leader: u64,
}

pub struct Etcd {
    members: Vec<Daemon>,
    channels: Vec<Channel>,
    folder: TempDir,
}

fn url(port: usize, place: usize) -> String {
    format!("http://127.0.0.1:{}", port + 10 * place)
}

async fn call<M, R>(channel: &Channel, path: &'static str, message: M) -> Result<R>
where
    M: prost::Message + 'static,
    R: prost::Message + Default + 'static,
{
    let mut client = tonic::client::Grpc::new(channel.clone());
    client.ready().await?;
    let path = http::uri::PathAndQuery::from_static(path);
    Ok(client.unary(tonic::Request::new(message), path, tonic_prost::ProstCodec::default()).await?.into_inner())
}

async fn put(channel: &Channel, number: usize) -> Result<()> {
    let message = Put { key: number.to_be_bytes().into(), value: vec![b'x'; VALUE_BYTES] };
    call(channel, "/etcdserverpb.KV/Put", message).await
}

impl Etcd {
    pub async fn start() -> Result<Etcd> {
        let connect = |place| anyhow::Ok(Endpoint::from_shared(url(2_379, place))?.connect_lazy());
        let mut etcd =
            Etcd { members: Vec::new(), channels: (0..3).map(connect).collect::<Result<_>>()?, folder: scratch()? };
        etcd.members = (0..3).map(|place| etcd.start_member(place)).collect::<Result<_>>()?;
        etcd.leader().await?;
        Ok(etcd)
    }

    async fn connect(&self, place: usize) -> Result<Channel> {
        Ok(Endpoint::from_shared(url(2_379, place))?.connect().await?)
    }

    /// Gives the writes a second, all sent to the leader.
    pub async fn submit(&self, extent: Extent) -> Result<f64> {
        let (leader, mut channels) = (self.leader().await?, Vec::new());
        for _ in 0..CONNECTIONS {
            channels.push(self.connect(leader).await?);
        }
        drive(CALLERS, extent, async |number: usize| put(&channels[number % CONNECTIONS], number).await).await
    }

    pub async fn stop(mut self) -> Result<()> {
        for member in &mut self.members {
            member.kill().await?;
        }
        Ok(())
    }
}

impl Replicated for Etcd {
    fn members(&mut self) -> &mut [Daemon] {
        &mut self.members
    }

    fn start_member(&self, place: usize) -> Result<Daemon> {
        let (client, peer) = (url(2_379, place), url(2_380, place));
        let all = Vec::from_iter((0..3).map(|place| format!("m{place}={}", url(2_380, place)))).join(",");
        let words = format!(
            "--name m{place} --listen-client-urls {client} --advertise-client-urls {client} \
             --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster {all} --log-level error"
        );
        let log = self.folder.path().join("log");
        Daemon::start(Command::new("etcd").args(words.split(' ')).current_dir(&self.folder), &log)
    }

    async fn leader(&self) -> Result<usize> {
        let mut found = None;
        let leads = async |place| {
            let asked = async { call(&self.connect(place).await?, "/etcdserverpb.Maintenance/Status", ()).await };
            let status: Status = tokio::time::timeout(Duration::from_secs(1), asked).await.ok()?.ok()?;
            (status.leader != 0).then_some(status.leader == status.header?.member_id)
        };
        until("etcd has a leader", 100, async || {
            let answers = [leads(0).await, leads(1).await, leads(2).await];
            found = answers.iter().position(|answer| *answer == Some(true)).filter(|_| !answers.contains(&None));
            Ok(found.is_some())
        })
        .await?;
        found.context("etcd has no leader")
    }

    async fn write(&self, place: usize) -> Result<()> {
        put(&self.channels[place], 0).await
    }
}
