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
}

wire!(Topologies as pb::Topologies, |this| pb::Topologies { list: this.list.to_wire() }, |stored| Topologies {
    list: Wire::from_wire(stored.list)?
});
// Always written, since feature level 1 requires it where it has it, and none where it is missing.
wire!(Topologies as Option<pb::Topologies>, |this| Some(this.to_wire()), |stored| Wire::<pb::Topologies>::from_wire(
    stored.unwrap_or_default()
)?);

oneof!(Layout in layout { Blocks, Tree, Flat });
