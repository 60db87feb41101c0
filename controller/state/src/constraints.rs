//! Which nodes a job accepts, by their features and the type of their GPUs.

use rackem_text::{features, gpu_type};

use crate::{Inventory, Shape};

impl Shape {
    /// Whether the node has the features and the type of GPU that the job asks for.
    pub fn accepts(&self, inventory: &Inventory) -> bool {
        let has_type = |asked: &str| inventory.gpu_type.as_deref().is_some_and(|own| gpu_type::matches(asked, own));
        let has_features = self.constraint.as_ref().is_none_or(|asked| asked.is_met_by(&inventory.features));
        has_features && self.gpu_type.as_deref().is_none_or(has_type)
    }

    /// Such as "the features a&b and GPUs of type x". `None` if any node will do.
    pub fn describe_constraints(&self) -> Option<String> {
        let features = self.constraint.as_ref().map(|constraint| match constraint.is_one_feature() {
            true => format!("the feature {constraint}"),
            false => format!("the features {constraint}"),
        });
        let gpus = self.gpu_type.as_ref().map(|name| format!("GPUs of type {name}"));
        match (features, gpus) {
            (Some(features), Some(gpus)) => Some(format!("{features} and {gpus}")),
            (features, gpus) => features.or(gpus),
        }
    }
}

impl Inventory {
    pub(crate) fn check_features(&self) -> Result<(), String> {
        features::settle(self.features.clone()).map_err(|error| error.0)?;
        self.gpu_type.as_deref().map_or(Ok(()), check_gpu_type)
    }
}

/// Types are compared as they are stored, so one in another spelling would never match.
pub(crate) fn check_gpu_type(name: &str) -> Result<(), String> {
    match gpu_type::parse(name).map_err(|error| error.0)? {
        parsed if parsed == name => Ok(()),
        parsed => Err(format!("the GPU type {name:?} must be written {parsed}")),
    }
}
