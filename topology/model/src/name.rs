//! Names of nodes, blocks and switches. They sort as people count: `n2` before `n10`.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::Serialize;

use crate::Error;

fn natural(a: &str, b: &str) -> Ordering {
    let (a, b) = (a.as_bytes(), b.as_bytes());
    let same = a.iter().zip(b).take_while(|(x, y)| x == y).count();
    let digits = |rest: &[u8]| rest.iter().take_while(|c| c.is_ascii_digit()).count();
    let (left, right) = (digits(&a[same..]), digits(&b[same..]));
    let in_number = (same > 0 && a[same - 1].is_ascii_digit()) || (left > 0 && right > 0);
    // Of two numbers the longer is the larger; zero-padded ones of one width then sort by their digits.
    let by_width = if in_number { left.cmp(&right) } else { Ordering::Equal };
    by_width.then_with(|| a[same..].cmp(&b[same..]))
}

/// The start of a name, in a form whose order agrees with [`natural`]. Most comparisons need no more.
type Prefix = [u64; 2];

/// Each number is led by its length, which sorts where a digit would.
fn prefix(text: &str) -> Prefix {
    let mut bytes = Vec::new();
    for run in text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        bytes.extend(run[0].is_ascii_digit().then_some(b'0' + run.len().min(9) as u8));
        if run[0].is_ascii_digit() && run.len() >= 9 {
            break;
        }
        bytes.extend(run);
    }
    let word = |start: usize| u64::from_be_bytes(std::array::from_fn(|i| bytes.get(start + i).copied().unwrap_or(0)));
    [word(0), word(8)]
}

macro_rules! name {
    ($(#[$doc:meta])* $type:ident, $what:literal, $max:literal, $extra:literal) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq)]
        pub struct $type(Arc<str>, Prefix);

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                let allowed = |c: char| c.is_ascii_alphanumeric() || $extra.contains(c);
                if text.len() > $max || !text.chars().all(allowed) || text.is_empty() || text.starts_with(['.', '-']) {
                    return Err(Error(format!(
                        "{:?} is not a {} name: use 1 to {} letters, digits and any of {}, not starting with . or -",
                        text.chars().take(80).collect::<String>(),
                        $what,
                        $max,
                        $extra
                    )));
                }
                Ok($type(text.into(), prefix(text)))
            }
        }

        impl Ord for $type {
            #[inline]
            fn cmp(&self, other: &Self) -> Ordering {
                self.1.cmp(&other.1).then_with(|| match Arc::ptr_eq(&self.0, &other.0) {
                    true => Ordering::Equal,
                    false => natural(&self.0, &other.0),
                })
            }
        }

        impl Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(&self.0)
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($type)).field(&self.0).finish()
            }
        }

        impl PartialOrd for $type {
            #[inline]
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl AsRef<str> for $type {
            fn as_ref(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

name!(
    /// A compute tray. Safe to use as a file name.
    NodeName, "node", 253, "._-"
);
name!(
    /// An NVLink domain, usually a rack.
    BlockName, "block", 253, "._-:+@/[]()"
);

name!(
    /// A network switch.
    SwitchName, "switch", 253, "._-:+@/()"
);

impl From<&NodeName> for BlockName {
    fn from(node: &NodeName) -> BlockName {
        BlockName(node.0.clone(), node.1)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn names_sort_as_people_count() {
        let sorted = ["n", "n1", "n1a", "n2", "n10", "r1t09", "r1t10", "r2t01", "r10t01"];
        assert!(sorted.map(|name| name.parse::<NodeName>().unwrap()).is_sorted_by(|a, b| a < b));
    }

    #[test]
    fn a_node_name_cannot_leave_its_folder() {
        for bad in ["", "..", "a/b", "a b", "a,b", "-rf", "é"] {
            assert!(bad.parse::<NodeName>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn a_prefix_never_disagrees(a in "[a-b0-2._]{1,22}|a[0-1]{7,11}", b in "[a-b0-2._]{1,22}|a[0-1]{7,11}") {
            prop_assert!([natural(&a, &b), Ordering::Equal].contains(&prefix(&a).cmp(&prefix(&b))));
        }

        #[test]
        fn the_order_is_total(mut names in proptest::collection::vec("[a0-2.]{0,4}", 3..8)) {
            names.sort_by(|a, b| natural(a, b));
            for (i, a) in names.iter().enumerate() {
                for b in &names[i..] {
                    prop_assert_eq!(natural(a, b), if a == b { Ordering::Equal } else { Ordering::Less });
                    prop_assert_eq!(natural(b, a), natural(a, b).reverse());
                }
            }
        }
    }
}
