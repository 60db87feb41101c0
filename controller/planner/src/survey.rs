//! Free nodes by block, and what each segment size could make of them.

use rackem_state::{Shape, Span, Time};

use crate::Capacity;
use crate::placement::Request;
use crate::timeline::{Seeker, Timeline};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tray {
    Free,
    /// Jobs have some of it.
    Shared,
    Busy,
    /// Idle, but booked or inside an exclusive job's block.
    SetAside,
    OutOfService,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Survey {
    pub blocks: Vec<(String, Vec<Tray>)>,
    pub segments: Vec<Fit>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fit {
    pub segment: u32,
    /// How many such segments the free nodes hold.
    pub fit: usize,
    /// The free nodes that those leave over.
    pub stranded: usize,
}

/// For one segment size, or for every size up to the largest block.
pub fn survey(capacity: &Capacity, now: Time, partition: Option<&str>, segment: Option<u32>) -> Result<Survey, String> {
    let (terrain, timeline) = (capacity.terrain(partition)?, Timeline::new(capacity, now));
    let anyone = Seeker::anyone(Span(1));
    let tray = |node: &usize| match &capacity.spots[*node] {
        spot if !spot.in_service => Tray::OutOfService,
        spot if !spot.is_idle() => [Tray::Busy, Tray::Shared][usize::from(capacity.open.contains(node))],
        _ if timeline.conflicts(*node, &anyone, now).next().is_some() => Tray::SetAside,
        _ => Tray::Free,
    };
    let units = terrain.units.iter().filter(|unit| !unit.nodes.is_empty());
    let blocks: Vec<(String, Vec<Tray>)> =
        units.map(|unit| (unit.name.clone(), unit.nodes.iter().map(tray).collect())).collect();
    let free = blocks.iter().flat_map(|(_, trays)| trays).filter(|tray| **tray == Tray::Free).count();

    let every_size = 1..=if terrain.has_blocks() { terrain.largest.min(256) as u32 } else { 0 };
    let segments = segment.map_or(every_size, |size| size..=size).map(|size| {
        let shape = |count: usize| Shape {
            nodes: count as u32 * size,
            segment: Some(size),
            partition: partition.map(Into::into),
            ..Shape::default()
        };
        Request::new(&shape(1), capacity)?;
        let fits = |count: &usize| {
            Request::new(&shape(*count), capacity)
                .is_ok_and(|request| request.fits(&timeline.present(&request, &anyone, |_| true)))
        };
        let fit = Vec::from_iter(1..=free / size as usize).partition_point(fits);
        Ok(Fit { segment: size, fit, stranded: free - fit * size as usize })
    });
    Ok(Survey { blocks, segments: segments.collect::<Result<_, String>>()? })
}
