//! The versions of each source's model, and what engines ask to have kept: their stored form and their limits.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::StatusCode;
use prost::Message;
use rackem_disk::record;
use rackem_proto::api;
use rackem_proto::store::{EngineMemory, ModelVersion};

use super::store::Records;
use crate::changes::{changes, summary};
use crate::site::DEFAULT_SOURCE;
use crate::{Error, Model, Result};

/// For each source.
const VERSIONS: usize = 100;
/// Besides the default one.
const SOURCES: usize = 16;
const MEMORIES: usize = 64;
/// Beyond this the oldest versions go, but never a source's last.
const BYTES: usize = 32 << 20;
const RECORD_BYTES: usize = 16 << 20;

/// The records at one moment.
pub struct Archive(pub Records);

/// Records to put, and keys to remove.
pub type Edit = (Records, Vec<String>);

fn now_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

fn compress(text: &str) -> Result<bytes::Bytes> {
    let bytes = zstd::encode_all(text.as_bytes(), 3).map_err(Error::internal)?;
    let large = || Error::invalid(format!("compressed, the topology is over the limit of {} MiB", RECORD_BYTES >> 20));
    (bytes.len() <= RECORD_BYTES).then(|| bytes.into()).ok_or_else(large)
}

fn expand(bytes: &[u8]) -> Result<String> {
    String::from_utf8(zstd::decode_all(bytes).map_err(Error::internal)?).map_err(Error::internal)
}

fn version_key(source: &str, number: u64) -> String {
    format!("version.{source}.{number:010}")
}

impl Archive {
    fn read<M: Message + Default>(&self, key: &str) -> Result<Option<M>> {
        let decoded = self.0.get(key).map(|bytes| record::decode(bytes)).transpose();
        decoded.map_err(|error| Error::internal(format!("history/{key}: {error}; restore that file, or remove it")))
    }

    /// Each source's version numbers, rising.
    fn numbers(&self) -> BTreeMap<&str, Vec<u64>> {
        let mut numbers = BTreeMap::<_, Vec<_>>::new();
        for (source, number) in self.0.keys().filter_map(|key| key.strip_prefix("version.")?.split_once('.')) {
            number.parse().into_iter().for_each(|number| numbers.entry(source).or_default().push(number));
        }
        numbers
    }

    pub(crate) fn last_number(&self, source: &str) -> Option<u64> {
        self.numbers().get(source)?.last().copied()
    }

    fn version(&self, source: &str, number: u64) -> Result<ModelVersion> {
        self.read(&version_key(source, number))?.ok_or_else(|| {
            let kept = match self.numbers().get(source).map(Vec::as_slice) {
                Some([first, .., last]) => format!("versions {first} to {last}"),
                Some([only]) => format!("only version {only}"),
                _ => "none".into(),
            };
            Error::new(StatusCode::NOT_FOUND, format!("there is no version {number}; the history has {kept}"))
        })
    }

    /// A version's model, in its JSON form.
    pub fn json(&self, source: &str, number: u64) -> Result<String> {
        expand(&self.version(source, number)?.model)
    }

    pub(crate) fn last_model(&self, source: &str) -> Result<Option<Model>> {
        self.last_number(source).map(|number| Model::from_json(&self.json(source, number)?)).transpose()
    }

    pub(crate) fn last_found_at(&self, source: &str) -> Option<SystemTime> {
        Some(UNIX_EPOCH + Duration::from_millis(self.version(source, self.last_number(source)?).ok()?.unix_ms))
    }

    /// All but the status.
    pub fn history(&self, source: &str) -> Result<api::GetTopologyHistoryResponse> {
        let numbers = self.numbers();
        if source != DEFAULT_SOURCE && !numbers.contains_key(source) {
            let cause = format!("there is no source {:?}", rackem_text::excerpt(source, 80));
            return Err(Error::new(StatusCode::NOT_FOUND, cause));
        }
        let version = |number: &u64| {
            let ModelVersion { unix_ms, cause, summary, nodes, .. } = self.version(source, *number)?;
            let found_at = Some((UNIX_EPOCH + Duration::from_millis(unix_ms)).into());
            Ok(api::TopologyVersion { number: *number, found_at, cause, summary, nodes })
        };
        let named = |(name, numbers): (&&str, &Vec<u64>)| {
            Ok(api::TopologySource {
                name: name.to_string(),
                provider: self.version(name, numbers[numbers.len() - 1])?.provider,
            })
        };
        Ok(api::GetTopologyHistoryResponse {
            versions: numbers.get(source).into_iter().flatten().map(version).collect::<Result<_>>()?,
            sources: numbers.iter().map(named).collect::<Result<_>>()?,
            ..Default::default()
        })
    }

    pub(crate) fn memory(&self, id: &str) -> Result<Option<String>> {
        self.read::<EngineMemory>(&format!("memory.{id}"))?.map(|memory| expand(&memory.text)).transpose()
    }

    pub(crate) fn with_version(
        self,
        source: &str,
        provider: &str,
        cause: &str,
        [old, new]: [&Model; 2],
    ) -> Result<Edit> {
        let version = ModelVersion {
            unix_ms: now_ms(),
            provider: provider.into(),
            cause: cause.into(),
            summary: summary(&changes(old, new)),
            nodes: new.instances().len() as u32,
            model: compress(&new.to_json())?,
        };
        let key = version_key(source, self.last_number(source).unwrap_or(0) + 1);
        self.with(key, record::encode(&version))
    }

    pub(crate) fn with_memory(self, id: &str, text: Option<&str>) -> Result<Edit> {
        let key = format!("memory.{id}");
        match text {
            Some(text) => self.with(key, record::encode(&EngineMemory { unix_ms: now_ms(), text: compress(text)? })),
            None => Ok((Records::new(), vec![key])),
        }
    }

    /// Adds a record, and removes what is then beyond the limits.
    fn with(mut self, key: String, bytes: Vec<u8>) -> Result<Edit> {
        let put = Records::from([(key, bytes.into())]);
        self.0.extend(put.clone());
        let (mut remove, mut older, mut sources) = (Vec::new(), Vec::new(), Vec::new());
        for (source, numbers) in self.numbers() {
            let dated = |number: &u64| Ok((self.version(source, *number)?.unix_ms, version_key(source, *number)));
            let mut versions = numbers.iter().map(dated).collect::<Result<Vec<_>>>()?;
            remove.extend(versions.drain(..numbers.len().saturating_sub(VERSIONS)).map(|(_, key)| key));
            older.extend(versions.iter().rev().skip(1).cloned());
            sources.extend(
                versions.last().map(|(at, _)| *at).filter(|_| source != DEFAULT_SOURCE).map(|at| (at, versions)),
            );
        }
        sources.sort();
        let surplus = sources.len().saturating_sub(SOURCES);
        remove.extend(sources.drain(..surplus).flat_map(|(_, versions)| versions).map(|(_, key)| key));

        let dated = |key: &String| Ok((self.read::<EngineMemory>(key)?.unwrap_or_default().unix_ms, key.clone()));
        let mut memories =
            self.0.keys().filter(|key| key.starts_with("memory.")).map(dated).collect::<Result<Vec<_>>>()?;
        memories.sort();
        remove.extend(memories.drain(..memories.len().saturating_sub(MEMORIES)).map(|(_, key)| key));

        remove.iter().for_each(|key| drop(self.0.remove(key)));
        let mut bytes: usize = self.0.values().map(|record| record.len()).sum();
        older.sort();
        for (_, key) in older {
            if bytes > BYTES
                && let Some(record) = self.0.get(&key)
            {
                bytes -= record.len();
                remove.push(key);
            }
        }
        Ok((put, remove))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Instance;

    fn edit(records: &mut Records, change: impl FnOnce(Archive) -> Result<Edit>) {
        let (put, remove) = change(Archive(records.clone())).unwrap();
        records.extend(put);
        remove.iter().for_each(|key| drop(records.remove(key)));
    }

    #[test]
    fn the_oldest_go_at_each_limit_but_never_the_default_source() {
        let (records, empty) = (&mut Records::new(), &Model::default());
        let model = &Model::new(vec![Instance { node: "n1".into(), ..Instance::default() }]).unwrap();
        for source in (0..VERSIONS + 2).map(|_| DEFAULT_SOURCE.into()).chain((10..12 + SOURCES).map(|n| n.to_string()))
        {
            edit(records, |archive| archive.with_version(&source, "test", "a test", [empty, model]));
        }
        (100..102 + MEMORIES)
            .for_each(|id| edit(records, |archive| archive.with_memory(&id.to_string(), Some("text"))));
        let archive = Archive(records.clone());
        let history = archive.history(DEFAULT_SOURCE).unwrap();
        assert_eq!((history.versions.len(), history.versions[0].number), (VERSIONS, 3));
        assert_eq!((history.sources.len(), history.sources[0].name.as_str()), (SOURCES + 1, "12"));
        assert_eq!(["101", "102"].map(|id| archive.memory(id).unwrap()), [None, Some("text".into())]);
        assert!(archive.json(DEFAULT_SOURCE, 2).unwrap_err().message.ends_with("versions 3 to 102"));
    }

    #[test]
    fn large_versions_make_room_but_the_last_stays() {
        let large = record::encode(&ModelVersion { model: vec![0; BYTES / 3].into(), ..ModelVersion::default() });
        let records = &mut Records::new();
        for (source, number) in [("other", 1), (DEFAULT_SOURCE, 1), (DEFAULT_SOURCE, 2)] {
            edit(records, |archive| archive.with(version_key(source, number), large.clone()));
        }
        assert!(records.keys().eq(&[version_key(DEFAULT_SOURCE, 2), version_key("other", 1)]));
    }
}
