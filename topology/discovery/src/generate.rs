//! One generation, from a request to an engine's answer.

use std::path::Path;

use crate::engines::Published;
use crate::{Error, Model, Params, Request, Result, engines, identity, providers};

/// Runs a request that may name anything. Its paths start from `folder`.
pub async fn generate(request: &Request, folder: &Path) -> Result<Published> {
    let provider = providers::all().find(|(name, _)| Some(*name) == request.provider.name.as_deref());
    let engine = engines::all().find(|(name, _)| Some(*name) == request.engine.name.as_deref());
    let ((_, provider), (_, engine)) =
        provider.zip(engine).ok_or_else(|| Error::invalid("unknown provider or engine"))?;
    let params = Params::trusted(&request.provider.params, folder);
    let provider = provider(&params, &request.provider.credentials)?;
    let engine = engine(&Params::trusted(&request.engine.params, folder))?;
    let members = match request.nodes.is_empty() && !provider.lists_nodes() {
        true => engine.nodes(provider.cloud()).await?.unwrap_or_default(),
        false => request.nodes.clone(),
    };
    let mut instances = identity::join(&provider.discover(&members).await?, &members);
    let trim: usize = params.get("trimTiers")?.unwrap_or(0);
    instances.iter_mut().for_each(|instance| instance.tiers.truncate(instance.tiers.len().saturating_sub(trim)));
    engine.publish(&Model::new(instances)?, None).await
}
