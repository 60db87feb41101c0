//! Compiles the .proto files with protox, so that no `protoc` is needed.

use std::path::PathBuf;

use prost::Message;

const PUBLIC: &str = "rackem/v1/scheduler.proto";
const INTERNAL: [&str; 5] = [
    "rackem/node/v1/hosts.proto",
    "rackem/node/v1/local.proto",
    "rackem/node/v1/witness.proto",
    "rackem/store/v1/discovery.proto",
    "rackem/peer/v1/peer.proto",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=rackem");
    // For the SDK's build, which reads the options' declarations.
    println!("cargo::metadata=root={}", std::env::var("CARGO_MANIFEST_DIR")?);
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), protox::compile([PUBLIC], ["."])?.encode_to_vec())?;
    tonic_prost_build::configure()
        .bytes(".rackem.store.v1")
        .btree_map(".")
        .codec_path("crate::codec::Codec")
        .compile_fds(protox::compile([PUBLIC].iter().chain(&INTERNAL), ["."])?)?;
    Ok(())
}
