//! The hosts' addresses, and what happens to the traffic between them.

mod namespaces;
mod proxies;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use self::namespaces::Namespaces;
pub use self::proxies::Proxies;
use super::locked;

/// The clients are host 0, the controllers' hosts follow, and then the nodes'.
pub type Host = usize;

pub const PORT: u16 = 7400;

#[derive(Debug, Clone, Copy, Default)]
pub struct Conditions {
    pub cut: bool,
    pub loss_percent: u32,
    pub delay: Duration,
}

#[derive(Debug, Clone)]
pub struct Rule {
    pub from: Vec<Host>,
    pub to: Vec<Host>,
    pub both_ways: bool,
    pub conditions: Conditions,
}

#[derive(Clone, Default)]
pub struct Weather(Arc<Mutex<BTreeMap<u64, Rule>>>);

/// A rule holds until this is dropped.
pub struct Imposed(Weather, u64);

impl Drop for Imposed {
    fn drop(&mut self) {
        locked(&self.0.0).remove(&self.1);
    }
}

impl Weather {
    pub fn impose(&self, rule: Rule) -> Imposed {
        let mut rules = locked(&self.0);
        let key = rules.last_key_value().map_or(0, |(last, _)| last + 1);
        rules.insert(key, rule);
        Imposed(self.clone(), key)
    }

    fn between(&self, from: Host, to: Host) -> Conditions {
        let covers = |rule: &Rule, from, to| rule.from.contains(&from) && rule.to.contains(&to);
        let rules = locked(&self.0);
        let applies =
            rules.values().filter(|rule| covers(rule, from, to) || (rule.both_ways && covers(rule, to, from)));
        applies.fold(Conditions::default(), |all, Rule { conditions: one, .. }| Conditions {
            cut: all.cut || one.cut,
            loss_percent: all.loss_percent.max(one.loss_percent),
            delay: all.delay + one.delay,
        })
    }
}

pub enum Network {
    Namespaces(Namespaces),
    Proxies(Proxies),
}

impl Network {
    /// Where the others reach this host.
    pub fn address(&self, host: Host) -> Ipv4Addr {
        match self {
            Network::Namespaces(_) => Namespaces::address(host),
            Network::Proxies(proxies) => proxies.front(host),
        }
    }

    /// Where a controller on it listens.
    pub fn listen_address(&self, host: Host) -> Ipv4Addr {
        match self {
            Network::Namespaces(_) => Namespaces::address(host),
            Network::Proxies(proxies) => proxies.back(host),
        }
    }

    /// The program, to be run on this host. Pass its process id to [`Network::started`].
    pub fn command(&self, host: Host, program: &Path) -> Command {
        match self {
            Network::Namespaces(namespaces) => namespaces.command(host, program),
            Network::Proxies(_) => Command::new(program),
        }
    }

    pub fn started(&self, host: Host, pid: u32) {
        if let Network::Proxies(proxies) = self {
            proxies.started(host, pid);
        }
    }
}
