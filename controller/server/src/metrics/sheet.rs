//! The metrics of one scrape.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::{Metric, Registry};

/// The encoder escapes the values.
pub type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
pub struct Sheet(Registry);

pub fn labels<const N: usize>(keys: [&'static str; N], values: [&str; N]) -> Labels {
    keys.into_iter().zip(values.map(String::from)).collect()
}

pub fn seconds(milliseconds: u64) -> f64 {
    milliseconds as f64 / 1_000.0
}

impl Sheet {
    /// A counter's name gets `_total` after it.
    pub fn add(&mut self, name: &str, help: &str, metric: impl Metric) {
        self.0.register(name, help, metric);
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: impl Into<f64>) {
        self.add(name, help, ConstGauge::new(value.into()));
    }

    pub fn gauges<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        keys: [&'static str; N],
        series: impl IntoIterator<Item = ([&'a str; N], f64)>,
    ) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (values, value) in series {
            family.get_or_create(&labels(keys, values)).set(value);
        }
        self.add(name, help, family);
    }

    /// OpenMetrics, with no closing line.
    pub fn text(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode_registry(&mut text, &self.0).expect("a String grows as needed");
        text
    }
}
