//! A node's open connections to the controllers. With them, finding a new leader costs nobody a handshake.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::join_all;
use rackem_proto::dial::Dialer;
use rackem_proto::node::PingRequest;
use rackem_proto::node::node_link_client::NodeLinkClient;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Status};

/// A follower that has restarted has its nodes back within this time.
const PING_INTERVAL: Duration = Duration::from_secs(60);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
const BRIEF_PATIENCE: Duration = Duration::from_millis(750);

pub struct Connections {
    by_address: BTreeMap<String, Channel>,
    dialer: watch::Receiver<Dialer>,
}

/// Whether the controller itself has answered. A status with a source is the connection's own failure, and silence may be.
pub fn is_an_answer(status: &Status) -> bool {
    std::error::Error::source(status).is_none() && status.code() != Code::DeadlineExceeded
}

impl Connections {
    pub fn new(dialer: watch::Receiver<Dialer>) -> Connections {
        Connections { by_address: BTreeMap::new(), dialer }
    }

    pub fn get(&mut self, address: &str) -> Option<Channel> {
        // A connection goes on showing the certificate that it began with.
        if self.dialer.has_changed().unwrap_or(false) {
            self.dialer.mark_unchanged();
            self.by_address.clear();
        }
        self.by_address.get(address).cloned()
    }

    /// `None` closes it.
    pub fn set(&mut self, address: &str, channel: Option<Channel>) {
        match channel {
            Some(channel) => self.by_address.insert(address.to_owned(), channel),
            None => self.by_address.remove(address),
        };
    }

    /// Closes those that do not answer at once. Whatever has silenced a leader may have taken followers too.
    pub async fn drop_silent(&mut self) {
        let pings = std::mem::take(&mut self.by_address).into_iter().map(|(address, channel)| async move {
            timeout(BRIEF_PATIENCE, answers(channel)).await.ok().flatten().map(|channel| (address, channel))
        });
        self.by_address = join_all(pings).await.into_iter().flatten().collect();
    }

    /// Keeps one open to each of these, and to no other.
    pub async fn stand_by(&mut self, addresses: &[&String], turns: &Semaphore) -> Infallible {
        self.by_address.retain(|address, _| addresses.contains(&address));
        // Thousands of nodes attach at once, and these can wait.
        sleep(rand::random_range(PING_INTERVAL / 12..PING_INTERVAL / 2)).await;
        loop {
            for address in addresses {
                let _turn = turns.acquire().await;
                let answered = timeout(PING_TIMEOUT, self.ping(address)).await;
                self.set(address, answered.ok().flatten());
            }
            sleep(PING_INTERVAL).await;
        }
    }

    async fn ping(&mut self, address: &str) -> Option<Channel> {
        let channel = match self.get(address) {
            Some(open) => open,
            None => self.dialer.borrow().clone().for_heartbeats().endpoint(address).ok()?.connect_lazy(),
        };
        answers(channel).await
    }
}

/// Returns once `dialer` has changed and this controller answers the new one. Only then is the change marked as seen.
pub async fn redial(dialer: &mut watch::Receiver<Dialer>, address: &str) -> Channel {
    loop {
        let mut latest = dialer.clone();
        if latest.changed().await.is_err() {
            return std::future::pending().await;
        }
        let endpoint = latest.borrow_and_update().clone().for_heartbeats().endpoint(address);
        if let Ok(channel) = endpoint.map(|endpoint| endpoint.connect_lazy())
            && let Ok(Some(channel)) = timeout(PING_TIMEOUT, answers(channel)).await
        {
            *dialer = latest;
            return channel;
        }
        sleep(rand::random_range(PING_TIMEOUT..PING_TIMEOUT * 2)).await;
    }
}

async fn answers(channel: Channel) -> Option<Channel> {
    let answer = NodeLinkClient::new(channel.clone()).ping(PingRequest {}).await;
    answer.err().is_none_or(|status| is_an_answer(&status)).then_some(channel)
}
