//! The stored form of topologies.

use rackem_proto::store as pb;
use rackem_topology::*;

use super::{Wire, messages, oneof, wire};

wire!(SwitchName as String, |this| this.to_string(), |stored| stored.parse()?);
wire!(() as pb::Flat, |_this| pb::Flat {}, |_stored| ());
wire!(
    Blocks as pb::Blocks,
    |this| pb::Blocks { sizes: this.sizes().to_wire(), blocks: this.blocks().to_wire() },
    |stored| Blocks::new(stored.sizes, Wire::from_wire(stored.blocks)?)
);

messages! {
    Block { name, nodes }
    Switch { name, nodes, switches }
    Tree { switches }
    Topology { name, default, layout }
    Topologies { list }
}

oneof!(Layout in layout { Blocks, Tree, Flat });
