//! A network namespace for each host, whose only link is a TUN device. This process is the switch
//! between them, so loss and delay need no kernel module, and nothing outlives it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use nix::sched::{CloneFlags, unshare};
use rand::{RngExt, SeedableRng};

use super::{Host, Weather};
use crate::Random;

const DEVICE: &str = "lab0";
/// Where an IPv4 header has the last byte of its destination.
const DESTINATION: usize = 19;

type Delayed = (Instant, Host, Vec<u8>);

pub struct Namespaces(Vec<File>);

impl Namespaces {
    pub fn address(host: Host) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, 0, host as u8 + 1)
    }

    /// The calling thread, and every thread that it starts from now on, is on host 0.
    pub fn create(hosts: usize, weather: &Weather, seed: u64) -> anyhow::Result<Namespaces> {
        // Each is left behind by entering the next, and its open file keeps it.
        let mut made = (0..hosts).rev().map(enter_new).collect::<anyhow::Result<Vec<_>>>()?;
        made.reverse();
        let (namespaces, devices): (Vec<_>, Vec<_>) = made.into_iter().unzip();
        let (devices, (delay, delayed)) = (Arc::new(devices), mpsc::channel());
        for host in 0..hosts {
            let (devices, weather, delay) = (devices.clone(), weather.clone(), delay.clone());
            std::thread::spawn(move || {
                switch(host, &devices, &weather, &delay, Random::seed_from_u64(seed ^ host as u64))
            });
        }
        std::thread::spawn(move || deliver_late(&devices, &delayed));
        Ok(Namespaces(namespaces))
    }

    pub fn command(&self, host: Host, program: &Path) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/proc/{}/fd/{}", std::process::id(), self.0[host].as_raw_fd())).arg(program);
        command
    }
}

/// Moves this thread to a new namespace, and gives that and its device.
fn enter_new(host: Host) -> anyhow::Result<(File, File)> {
    unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
    let device = open_tun().context("cannot make a TUN device")?;
    let address = Namespaces::address(host);
    for words in [
        "link set lo up".into(),
        format!("address add {address}/24 dev {DEVICE}"),
        format!("link set {DEVICE} mtu 9000 up"),
    ] {
        let status = Command::new("ip").args(words.split(' ')).status().context("cannot run `ip`, from iproute2")?;
        ensure!(status.success(), "`ip {words}` failed");
    }
    Ok((File::open("/proc/thread-self/ns/net")?, device))
}

#[expect(unsafe_code, reason = "no crate of ours wraps this ioctl")]
fn open_tun() -> std::io::Result<File> {
    let device = File::options().read(true).write(true).open("/dev/net/tun")?;
    // A `struct ifreq`: 16 bytes of name, and then a union of 24 whose first member here is the flags.
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..DEVICE.len()].copy_from_slice(DEVICE.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as i16).to_ne_bytes());
    // SAFETY: the descriptor is open, and the kernel reads and writes one `ifreq`, which is the buffer's size.
    match unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) } {
        0 => Ok(device),
        _ => Err(std::io::Error::last_os_error()),
    }
}

fn switch(from: Host, devices: &[File], weather: &Weather, delay: &Sender<Delayed>, mut random: Random) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length) = (&devices[from]).read(&mut buffer) {
        let packet = &buffer[..length];
        let to =
            packet.get(DESTINATION).filter(|_| packet[0] >> 4 == 4).and_then(|last| usize::from(*last).checked_sub(1));
        let Some(to) = to.filter(|to| *to < devices.len()) else { continue };
        let conditions = weather.between(from, to);
        if conditions.cut || random.random_ratio(conditions.loss_percent, 100) {
            continue;
        }
        if conditions.delay.is_zero() {
            let _ = (&devices[to]).write(packet);
        } else {
            // The jitter reorders packets too.
            let due = Instant::now() + conditions.delay.mul_f64(random.random_range(0.5..1.5));
            let _ = delay.send((due, to, packet.to_vec()));
        }
    }
}

fn deliver_late(devices: &[File], delayed: &Receiver<Delayed>) {
    let mut waiting = BTreeMap::<(Instant, u64), (Host, Vec<u8>)>::new();
    for serial in 0.. {
        while let Some(first) = waiting.first_entry().filter(|first| first.key().0 <= Instant::now()) {
            let (to, packet) = first.remove();
            let _ = (&devices[to]).write(&packet);
        }
        let wait = waiting
            .keys()
            .next()
            .map_or(Duration::from_secs(60), |(due, _)| due.saturating_duration_since(Instant::now()));
        match delayed.recv_timeout(wait) {
            Ok((due, to, packet)) => drop(waiting.insert((due, serial), (to, packet))),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
