//! Redis's commands: one table entry and one synchronous function each.
//!
//! A handler sees a transaction and its client's session, and no socket or back end. So the same
//! function serves a plain call and MULTI, and can run again after a conflict. It validates before
//! it changes anything, since an error reply undoes nothing.

pub mod acl;
mod admission;
pub mod args;
mod awaited;
mod call;
pub mod command;
mod context;
mod describe;
mod error;
pub mod executor;
pub mod families;
mod geohash;
#[doc(hidden)]
pub mod hyperloglog;
mod intake;
mod json_path;
mod keys;
pub mod limit;
mod long_double;
pub mod modules;
mod observe;
mod propagation;
mod reference;
mod replay;
pub mod score;
pub mod scripting;
mod secrets;
pub mod session;
pub mod syntax;
pub mod table;
pub mod tracking;

pub use admission::staleness_refusal;
pub use awaited::{Awaited, KeyState};
pub use call::Call;
pub use command::{Command, Flags, Handler};
pub use context::{AnyServer, CommandSettings, Context, ReplicaOptions, SharedCommandState};
pub use error::{Error, Result, Wait};
pub use families::bloom::BloomDefaults;
pub use intake::{Intake, Request};
pub use observe::count_late_failure;
use observe::{count_refusal, note_control};
pub use reference::reference;
pub use replay::Replay;
use rutile_data::glob;
pub use rutile_script::REDIS_VERSION;
pub use session::{ClientAttributes, Session, SnapshotRequest, Topic};
pub use table::{Invocation, numbered_commands};
