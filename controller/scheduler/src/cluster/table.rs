//! Nodes' numbers, and a table by node whose copies share what has not changed.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

/// A node's place in name order. It changes when nodes come or go.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeId(u32);

impl NodeId {
    #[inline]
    pub fn new(index: usize) -> NodeId {
        NodeId(index as u32)
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Rows that are copied together.
const CHUNK: usize = 64;

/// Each forecast has a copy. A lookup is two plain indexings, where a general persistent vector would walk a tree.
#[derive(Debug, Clone)]
pub(crate) struct NodeTable<T> {
    chunks: Vec<Arc<[T]>>,
    len: usize,
}

impl<T> NodeTable<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn ids(&self) -> impl Iterator<Item = NodeId> + use<T> {
        (0..self.len).map(NodeId::new)
    }

    pub fn iter(&self) -> impl Iterator<Item = (NodeId, &T)> {
        self.ids().map(|node| (node, &self[node]))
    }
}

impl<T> Default for NodeTable<T> {
    fn default() -> Self {
        NodeTable { chunks: Vec::new(), len: 0 }
    }
}

impl<T: Clone> From<Vec<T>> for NodeTable<T> {
    fn from(rows: Vec<T>) -> Self {
        NodeTable { chunks: rows.chunks(CHUNK).map(Arc::from).collect(), len: rows.len() }
    }
}

impl<T> Index<NodeId> for NodeTable<T> {
    type Output = T;

    #[inline]
    fn index(&self, node: NodeId) -> &T {
        &self.chunks[node.index() / CHUNK][node.index() % CHUNK]
    }
}

impl<T: Clone> IndexMut<NodeId> for NodeTable<T> {
    fn index_mut(&mut self, node: NodeId) -> &mut T {
        &mut Arc::make_mut(&mut self.chunks[node.index() / CHUNK])[node.index() % CHUNK]
    }
}
