//! A call as a test sees it, and what a test may do with it.

use std::time::Duration;

use bytes::Bytes;
use rutile_tikv_proto::errorpb;

use super::gate::Gate;

/// The calls that PD and the stores serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Method {
    GetMembers,
    /// One message of the stream, however many timestamps it asks for.
    Tso,
    GetRegion,
    ScanRegions,
    GetStore,
    GetAllStores,
    GetGcSafePoint,
    UpdateGcSafePoint,
    UpdateServiceGcSafePoint,
    GetGcState,
    AdvanceTxnSafePoint,
    AdvanceGcSafePoint,
    SetGcBarrier,
    DeleteGcBarrier,
    Get,
    BatchGet,
    Scan,
    Prewrite,
    Commit,
    BatchRollback,
    PessimisticLock,
    PessimisticRollback,
    TxnHeartBeat,
    CheckTxnStatus,
    CheckSecondaryLocks,
    ScanLock,
    ResolveLock,
    RawScan,
    UnsafeDestroyRange,
}

/// A request that has reached the simulator.
#[derive(Clone, Debug)]
pub struct Call {
    pub method: Method,
    /// The name in the `rutile-client` metadata, or empty.
    pub client: String,
    /// The store that was called, or `None` for PD.
    pub store: Option<u64>,
    /// The raw keys that a call to a store names. For a scan, its start.
    pub keys: Vec<Bytes>,
    /// The timestamp of the read, or the start of the transaction concerned. Zero for PD.
    pub start_ts: u64,
    /// Whether it came in a stream of batches, and not as a gRPC call of its own.
    pub is_batched: bool,
    /// The time after which the store is asked to drop it, or zero. The simulator serves it anyway.
    pub time_limit: Duration,
}

impl Call {
    /// Whether `key` is among the call's keys.
    pub fn has_key(&self, key: impl AsRef<[u8]>) -> bool {
        self.keys.iter().any(|each| each == key.as_ref())
    }
}

/// What becomes of a call. A delayed or held request is served even if its caller has given up.
#[derive(Clone, Debug)]
pub enum Verdict {
    /// Serve it, subject to the random faults. Every other verdict exempts the call from those.
    Pass,
    /// Lose it unserved.
    DropRequest,
    /// Serve it and lose the reply.
    DropReply,
    /// Serve it after this long.
    Delay(Duration),
    /// Serve it now and reply after this long.
    DelayReply(Duration),
    /// Serve it when the gate opens.
    Hold(Gate),
    /// Serve it now and reply when the gate opens.
    HoldReply(Gate),
    /// Serve it now, and again unasked when the gate opens.
    Duplicate(Gate),
    /// Answer with a region error, unserved. A call to PD is lost instead.
    Refuse(Box<errorpb::Error>),
    /// Answer, unserved, that the request's time ran out while it waited for a snapshot. TiKV reports
    /// that as a key error. A call whose reply has none is lost instead.
    TimeOut,
    /// Answer that too many calls are coming, unserved, as PD does under a rate limit. A call in a
    /// stream is lost instead.
    RateLimit,
    /// Serve it, and answer that the result is undetermined. PD's reply is lost instead.
    Undetermined,
}

impl Verdict {
    /// Refuses the call as an overloaded store does.
    pub fn busy() -> Self {
        let busy = errorpb::ServerIsBusy { reason: "scheduler is busy".into(), backoff_ms: 0 };
        Self::Refuse(Box::new(errorpb::Error { server_is_busy: Some(busy), ..Default::default() }))
    }
}
