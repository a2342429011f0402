//! The part of PD's and TiKV's gRPC protocol that Rutile speaks.
//!
//! The files in `proto/` declare only the calls and fields in use, under TiKV's package names and
//! field numbers. Protobuf skips what it does not know, so they interoperate with the full protocol.

pub mod key;
pub mod timestamp;

/// The gRPC metadata key under which a client names itself. TiKV ignores it; the simulator uses it
/// to tell clients apart.
pub const CLIENT_NAME_HEADER: &str = "rutile-client";

/// Region errors.
pub mod errorpb {
    tonic::include_proto!("errorpb");
}

/// Requests and replies of the transactional calls.
pub mod kvrpcpb {
    tonic::include_proto!("kvrpcpb");
}

/// Stores, regions and replicas.
pub mod metapb {
    tonic::include_proto!("metapb");
}

/// The placement driver's service.
pub mod pdpb {
    tonic::include_proto!("pdpb");
}

/// A store's service.
#[allow(clippy::large_enum_variant, reason = "the messages are generated")]
pub mod tikvpb {
    tonic::include_proto!("tikvpb");
}
