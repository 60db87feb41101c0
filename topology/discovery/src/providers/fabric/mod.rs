//! Providers that ask the network itself: InfiniBand, NetQ and NMX.

mod cables;
mod cliques;
mod clos;
mod dump;
mod in_pods;
mod infiniband;
mod netq;
mod nmx;
mod rails;

use super::Open;

pub const ALL: &[(&str, Open)] = &[
    ("infiniband-bm", infiniband::open_bare_metal),
    ("infiniband-k8s", in_pods::open),
    ("infiniband-sim", infiniband::open_file),
    ("netq", netq::open),
    ("nmx", nmx::open),
];
