//! Between the pure crates' types and their stored protobuf forms.
//!
//! The macros name every field on both sides, so a field added to one side alone does not compile.

pub mod api;
mod command;
mod group_checks;
mod notifications;
mod raft;
mod specs;
mod state;
mod step;
mod topology;

use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
pub use specs::{SpecRuns, job_with_spec, job_without_spec};

/// `Self` is stored as `W`.
pub trait Wire<W>: Sized {
    fn to_wire(&self) -> W;
    fn from_wire(wire: W) -> anyhow::Result<Self>;
}

/// Implements [`Wire`] from two closures.
macro_rules! wire {
    ($type:ty as $wire:ty, |$this:ident| $to:expr, |$stored:ident| $from:expr) => {
        impl $crate::codec::Wire<$wire> for $type {
            fn to_wire(&self) -> $wire {
                let $this = self;
                $to
            }
            fn from_wire($stored: $wire) -> anyhow::Result<Self> {
                Ok($from)
            }
        }
    };
}

/// Protobuf makes every message field optional. This makes one required.
macro_rules! required {
    ($type:ty as $wire:ty) => {
        $crate::codec::wire!($type as Option<$wire>, |this| Some(Wire::<$wire>::to_wire(this)), |stored| {
            Wire::<$wire>::from_wire(stored.ok_or_else(|| anyhow::anyhow!("a {} is missing", stringify!($type)))?)?
        });
    };
}

/// For a message that was added later: at its default it is left out, and it is read as that if it is missing.
macro_rules! defaulted {
    ($type:ty as $wire:ty) => {
        $crate::codec::wire!(
            $type as Option<$wire>,
            |this| (*this != <$type>::default()).then(|| Wire::<$wire>::to_wire(this)),
            |stored| stored.map(Wire::<$wire>::from_wire).transpose()?.unwrap_or_default()
        );
    };
}

/// Structs whose fields have the same names on both sides.
macro_rules! messages {
    ($($name:ident { $($field:ident),* })*) => {
        $crate::codec::messages!(required: $($name { $($field),* })*);
    };
    ($presence:ident: $($name:ident { $($field:ident),* })*) => {$(
        $crate::codec::wire!(
            $name as pb::$name,
            |this| pb::$name { $($field: this.$field.to_wire()),* },
            |stored| $name { $($field: Wire::from_wire(stored.$field)?),* }
        );
        $crate::codec::$presence!($name as pb::$name);
    )*};
}

/// Enums without data. An unknown value is an error, never a default.
macro_rules! enums {
    ($($name:ident { $($variant:ident),* })*) => {$(
        $crate::codec::wire!(
            $name as i32,
            |this| match this { $($name::$variant => pb::$name::$variant as i32),* },
            |stored| match pb::$name::try_from(stored) {
                $(Ok(pb::$name::$variant) => $name::$variant,)*
                _ => anyhow::bail!("{stored} is not a known {}", stringify!($name)),
            }
        );
    )*};
}

/// An enum whose variants each hold one value, stored as a message with a oneof named `kind`.
macro_rules! oneof {
    ($name:ident in $module:ident { $($variant:ident),* }) => {
        $crate::codec::wire!(
            $name as pb::$name,
            |this| pb::$name {
                kind: Some(match this { $($name::$variant(value) => pb::$module::Kind::$variant(value.to_wire())),* })
            },
            |stored| match stored.kind {
                $(Some(pb::$module::Kind::$variant(value)) => $name::$variant(Wire::from_wire(value)?),)*
                None => anyhow::bail!("a {} is of a kind that this release does not know", stringify!($name)),
            }
        );
        $crate::codec::required!($name as pb::$name);
    };
}

use {defaulted, enums, messages, oneof, required, wire};

wire!(bool as bool, |this| *this, |stored| stored);
wire!(i32 as i32, |this| *this, |stored| stored);
wire!(u32 as u32, |this| *this, |stored| stored);
wire!(u64 as u64, |this| *this, |stored| stored);
wire!(String as String, |this| this.clone(), |stored| stored);
wire!(Arc<[u8]> as Bytes, |this| Bytes::copy_from_slice(this), |stored| Arc::from(&stored[..]));

impl<T: Wire<W>, W> Wire<Option<W>> for Option<T> {
    fn to_wire(&self) -> Option<W> {
        self.as_ref().map(T::to_wire)
    }
    fn from_wire(wire: Option<W>) -> anyhow::Result<Self> {
        wire.map(T::from_wire).transpose()
    }
}

impl<T: Wire<W>, W> Wire<Vec<W>> for Vec<T> {
    fn to_wire(&self) -> Vec<W> {
        self.iter().map(T::to_wire).collect()
    }
    fn from_wire(wire: Vec<W>) -> anyhow::Result<Self> {
        wire.into_iter().map(T::from_wire).collect()
    }
}

impl<T: Wire<W>, W> Wire<W> for Arc<T> {
    fn to_wire(&self) -> W {
        T::to_wire(self)
    }
    fn from_wire(wire: W) -> anyhow::Result<Self> {
        T::from_wire(wire).map(Arc::new)
    }
}

pub fn encode_command(command: &rackem_state::Command) -> Bytes {
    prost::Message::encode_to_vec(&Wire::<rackem_proto::store::Command>::to_wire(command)).into()
}

/// The payload of one log entry.
pub fn encode_batch(at: rackem_state::Time, commands: &[rackem_state::Command]) -> Bytes {
    let batch = rackem_proto::store::Batch { at: at.0, commands: commands.iter().map(encode_command).collect() };
    prost::Message::encode_to_vec(&batch).into()
}

/// The time and the commands of one log entry.
pub fn decode_batch(bytes: Bytes) -> anyhow::Result<(rackem_state::Time, Vec<rackem_state::Command>)> {
    use prost::Message;
    use rackem_proto::store::{Batch, Command};
    let batch = Batch::decode(bytes)?;
    let commands = batch.commands.into_iter().enumerate().map(|(i, bytes)| {
        Command::decode(bytes).map_err(Into::into).and_then(Wire::from_wire).with_context(|| format!("command {i}"))
    });
    Ok((rackem_state::Time(batch.at), commands.collect::<anyhow::Result<_>>()?))
}
