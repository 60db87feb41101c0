//! `update`.

use clap::{ArgGroup, Args};
use rackem_client::api::UpdateJobRequest;
use rackem_client::{JobRef, options};
use rackem_console::exit::Outcome;
use rackem_console::{named, show};

use super::options::{OfUpdate, Options};
use crate::Changing;

#[derive(Args)]
#[command(override_usage = "rackem update <ID> <OPTION>...")]
#[command(group = ArgGroup::new("change").required(true).multiple(true).args(options::UPDATE.iter().map(|one| one.name)))]
pub struct Update {
    /// A job, an array, or one of its tasks, such as 12_3
    #[arg(value_parser = named::job)]
    id: JobRef,
    #[command(flatten)]
    options: Options<OfUpdate>,
    #[command(flatten)]
    changing: Changing,
}

impl Update {
    pub async fn run(self) -> Outcome {
        let client = self.changing.client()?;
        let (job_id, whole_array) = (client.job_id(self.id).await?, self.id.index.is_none());
        let mut request = UpdateJobRequest { job_id, whole_array, ..Default::default() };
        options::apply(options::UPDATE, &self.options.given, &mut request)?;
        client.update_job(request).await?.into_iter().for_each(show::warn);
        Ok(())
    }
}
