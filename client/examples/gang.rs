//! Runs a gang of 4 nodes in segments of 2, and prints its output as it comes.
//!
//! With `rackem dev` running and its `export` line pasted: `cargo run -p rackem-client --example gang`

use futures_util::TryStreamExt;
use rackem_client::{Client, Error, Output, OutputOptions, Submission};

#[tokio::main]
pub async fn main() -> Result<(), Error> {
    run(Client::from_env()?).await.map(|status| println!("exit status {status}"))
}

pub async fn run(client: Client) -> Result<u32, Error> {
    let report = "echo rank $RANK: segment $RACKEM_SEGMENT, block $RACKEM_BLOCK, channel $RACKEM_IMEX_CHANNEL";
    let id = client.submit(Submission::new(["sh", "-c", report]).nodes(4).segment(2)).await?.job_id;

    let mut options = OutputOptions::default();
    options.follow = true;
    let mut output = client.output(id, options);
    while let Some(piece) = output.try_next().await? {
        if let Output::Data { bytes, .. } = piece {
            print!("{}", String::from_utf8_lossy(&bytes));
        }
    }
    Ok(client.wait(id).await?.exit_code())
}
