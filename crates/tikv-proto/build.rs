//! Generates the messages and stubs with a compiler written in Rust, so building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["pdpb.proto", "tikvpb.proto"], ["proto"])?;
    tonic_prost_build::configure()
        .bytes(".")
        // Inline, this rare field would make every row of a scan ten times as large.
        .boxed(".kvrpcpb.KvPair.error")
        .build_transport(false)
        .build_server(std::env::var_os("CARGO_FEATURE_SERVER").is_some())
        .compile_fds(descriptors)?;
    Ok(())
}
