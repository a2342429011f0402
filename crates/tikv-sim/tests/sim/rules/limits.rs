//! The largest keys and requests that a store takes.

use rutile_tikv_proto::key::MAX_RAW_BYTES;

use crate::raw::Raw;
use crate::requests::sole;

#[tokio::test]
async fn a_key_is_measured_after_encoding() {
    let db = Raw::any_cluster().await;
    let longest = "k".repeat(MAX_RAW_BYTES - db.prefix.len());
    db.write(&[&format!("{longest}=1")]).await;
    let (too_long, start) = (format!("{longest}k"), db.ts().await);
    let prewrite = db.send(db.prewrite(start, &[&too_long])).await;
    assert!(sole(prewrite.errors).abort.contains("KeyTooLarge"));
    assert!(sole(db.send(db.lock(start, &too_long)).await.errors).abort.contains("KeyTooLarge"));
    assert_eq!(db.read(&too_long).await, "(none)");
}

#[tokio::test]
async fn a_request_must_fit_one_raft_entry() {
    let db = Raw::any_cluster().await;
    let half = "v".repeat(4 << 20);
    let request = db.prewrite(db.ts().await, &[&format!("a={half}"), &format!("b={half}")]);
    let error = db.send(request).await.region_error.unwrap();
    assert!(error.raft_entry_too_large.unwrap().entry_size > 8 << 20);
    assert_eq!(db.locks().await, []);

    let largest = "v".repeat(8191 << 10);
    db.write(&[&format!("a={largest}")]).await;
    assert!(db.read("a").await == largest);
}
