//! Backups in S3, or in a server that speaks its protocol.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::runtime::{Builder, Runtime};

use super::{File, IsCancelled, Target};
use crate::config::backups::{Credentials, S3Options, bucket_and_prefix};
use crate::net::tls::default_provider;

/// A request that fails is repeated a few times at once. Longer outages are for the caller to wait out.
const MAX_RETRIES: usize = 4;
const RETRY_TIME: Duration = Duration::from_secs(30);
/// Enough for a part of a snapshot at 150 kB a second.
const REQUEST_TIME: &str = "120s";
const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Bucket {
    client: AmazonS3,
    prefix: Path,
    /// It has no thread, and runs on those that call.
    runtime: Option<Runtime>,
    is_cancelled: IsCancelled,
}

impl Bucket {
    /// `path` is `bucket` or `bucket/prefix`. Keys come from AWS's usual environment variables.
    pub fn open(path: &str, options: &S3Options, is_cancelled: IsCancelled) -> Result<Self> {
        let (bucket, prefix) = bucket_and_prefix(path).map_err(anyhow::Error::msg)?;
        let retry = RetryConfig {
            max_retries: MAX_RETRIES,
            retry_timeout: RETRY_TIME,
            ..Default::default()
        };
        let mut builder = AmazonS3Builder::from_env()
            .with_bucket_name(bucket)
            .with_retry(retry)
            .with_config(Key::Client(ClientConfigKey::Timeout), REQUEST_TIME);
        // A secret that was made from a file often ends with a newline, on which the library panics.
        for key in [Key::AccessKeyId, Key::SecretAccessKey, Key::Token, Key::Region] {
            if let Some(value) = builder.get_config_value(&key) {
                let is_plain = value.trim().bytes().all(|byte| byte.is_ascii_graphic());
                ensure!(
                    is_plain,
                    "{} has a character that cannot be sent",
                    key.as_ref().to_uppercase()
                );
                builder = builder.with_config(key, value.trim());
            }
        }
        // Without keys, the library would ask the cloud's metadata address for some.
        let has_keys = builder.get_config_value(&Key::AccessKeyId).is_some_and(|id| !id.is_empty());
        ensure!(
            has_keys || options.credentials == Credentials::Instance,
            "S3 needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the environment, or \
             `backup-s3-credentials instance`"
        );
        if !options.region.is_empty() {
            builder = builder.with_region(&options.region);
        }
        if !options.endpoint.is_empty() {
            builder = builder.with_config(Key::S3Endpoint, &options.endpoint);
        }
        if options.endpoint.starts_with("http://") {
            builder = builder.with_allow_http(true);
        }
        // The HTTP client takes the process's default. This fails only if there is one already.
        let _ = default_provider().install_default();
        Ok(Self {
            client: builder.build()?,
            prefix,
            runtime: Some(Builder::new_current_thread().enable_all().build()?),
            is_cancelled,
        })
    }

    fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(Path::from(name).parts()).collect()
    }

    fn wait_for<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> Result<T> {
        let cancelled = async {
            while !(self.is_cancelled)() {
                tokio::time::sleep(CANCEL_POLL_INTERVAL).await;
            }
        };
        self.runtime.as_ref().context("the bucket is closed")?.block_on(async {
            tokio::select! {
                outcome = request => outcome.map_err(described),
                () = cancelled => bail!("the request to S3 was given up"),
            }
        })
    }
}

/// The library's errors repeat most of their causes in their own text, but not the first cause.
fn described(error: object_store::Error) -> anyhow::Error {
    let error = anyhow::Error::from(error);
    let (text, cause) = (error.to_string(), error.root_cause().to_string());
    let text = if text.contains(&cause) { text } else { format!("{text}: {cause}") };
    anyhow!(without_body(&text))
}

/// Keeps only the code and the message of S3's answer, since the rest may repeat the session token.
fn without_body(text: &str) -> String {
    let Some((start, body)) = text.split_once('<') else { return text.into() };
    let element = |name: &str| Some(body.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    format!(
        "{start}{}",
        Vec::from_iter(["Code", "Message"].into_iter().filter_map(element)).join(": ")
    )
}

impl Target for Bucket {
    fn put(&self, name: &str, contents: Bytes) -> Result<()> {
        self.wait_for(self.client.put(&self.path(name), contents.into())).map(drop)
    }

    fn get(&self, name: &str) -> Result<Option<Bytes>> {
        self.wait_for(async {
            match self.client.get(&self.path(name)).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                found => found?.bytes().await.map(Some),
            }
        })
    }

    fn files(&self, folder: &str) -> Result<Vec<File>> {
        let files = self.client.list(Some(&self.path(folder))).map_ok(|object| File {
            name: format!("{folder}/{}", object.location.filename().unwrap_or_default()),
            bytes: object.size,
        });
        self.wait_for(files.try_collect())
    }

    fn folders(&self) -> Result<Vec<String>> {
        let listing = self.wait_for(self.client.list_with_delimiter(Some(&self.prefix)))?;
        Ok(listing.common_prefixes.iter().filter_map(Path::filename).map(String::from).collect())
    }

    fn delete(&self, names: &[String]) -> Result<()> {
        let paths = Vec::from_iter(names.iter().map(|name| Ok(self.path(name))));
        let deleted = self.client.delete_stream(stream::iter(paths).boxed());
        self.wait_for(deleted.try_for_each(|_| async { Ok(()) }))
    }
}

impl Drop for Bucket {
    fn drop(&mut self) {
        // A lookup of the server's name may hang, and a plain drop would wait for it.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_cut_to_its_code_and_message() {
        let text = "status 400: <?xml?><Error><Code>ExpiredToken</Code><Message>It has expired.\
                    </Message><Token-0>secret</Token-0></Error>";
        assert_eq!(without_body(text), "status 400: ExpiredToken: It has expired.");
    }
}
