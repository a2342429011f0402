//! The command line: help, mistakes, `check-config`, completions and the man page.

use std::ffi::OsStr;
use std::fs;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use rutiledb::Config;
use tempfile::TempDir;

use super::{Rutile, program};
use crate::safety::site::{Site, stop};
use crate::support::backend::Backend;
use crate::support::child::Child;
use crate::support::trial;

const SUBCOMMANDS: [&str; 8] =
    ["import", "export", "restore", "compare", "check", "check-config", "completions", "man"];

pub fn trials() -> Vec<Trial> {
    let named =
        |name, test: fn() -> Result<()>| trial(format!("process::command_line::{name}"), test);
    vec![
        named("help_and_version_are_printed", help_and_version_are_printed),
        named("documents_cover_every_option", documents_cover_every_option),
        named("a_slip_gets_a_suggestion", a_slip_gets_a_suggestion),
        named("check_config_names_each_problem", check_config_names_each_problem),
        named("check_config_leaves_no_trace", check_config_leaves_no_trace),
        named("operands_stand_among_options", operands_stand_among_options),
        named("export_replaces_only_its_own_files", export_replaces_only_its_own_files),
        named("a_report_that_cannot_be_printed", a_report_that_cannot_be_printed),
        named("compare_takes_its_urls_anywhere", compare_takes_its_urls_anywhere),
        named("no_error_repeats_a_password", no_error_repeats_a_password),
    ]
}

/// Runs the program in `folder`, expects `status`, and returns all that it printed.
fn run(folder: &Path, args: impl IntoIterator<Item: AsRef<OsStr>>, status: i32) -> Result<String> {
    let mut command = program();
    let mut child =
        Child::spawn(command.current_dir(folder).env_remove("REDISCLI_AUTH").args(args))?;
    let (exit, output) = (child.wait_for_exit()?, child.log()?);
    ensure!(exit.code() == Some(status), "{command:?} ended with {exit}: {output}");
    Ok(output)
}

fn expect(folder: &Path, line: &str, status: i32, text: &str) -> Result<String> {
    let output = run(folder, line.split(' '), status)?;
    ensure!(output.contains(text), "`{line}` does not say {text:?}: {output}");
    Ok(output)
}

fn help_and_version_are_printed() -> Result<()> {
    let folder = TempDir::new()?;
    let folder = folder.path();
    for line in ["--version", "-v", "-V"] {
        expect(folder, line, 0, concat!("rutile ", env!("CARGO_PKG_VERSION"), "\n"))?;
    }
    for line in ["help", "--help", "-h", "--port 0 --help", "missing.conf --help"] {
        let help = expect(folder, line, 0, "--appendfsync")?;
        ensure!(SUBCOMMANDS.iter().all(|name| help.contains(&format!("\n  {name} "))), "{help}");
        ensure!(!help.contains("]("), "the help has a link in Markdown");
    }
    for name in SUBCOMMANDS {
        let help = expect(folder, &format!("{name} --help"), 0, &format!("Usage: rutile {name}"))?;
        expect(folder, &format!("help {name}"), 0, &help)?;
    }
    expect(folder, "import a.rdb --dir data --help", 0, "--map-db <FROM:TO>")?;
    ensure!(fs::read_dir(folder)?.count() == 0, "asking for help has made a file");
    Ok(())
}

fn documents_cover_every_option() -> Result<()> {
    let folder = TempDir::new()?;
    let names = Config::options().into_iter().map(|option| option.name);
    let names: Vec<_> = names.chain(SUBCOMMANDS).chain(["skip-clashes", "salvage"]).collect();
    for (line, start) in [
        ("completions bash", "complete -F _rutile"),
        ("completions zsh", "#compdef rutile"),
        ("completions fish", "complete -c rutile"),
        ("man", ".TH RUTILE 1"),
    ] {
        let text = expect(folder.path(), line, 0, start)?.replace("\\-", "-");
        let missing: Vec<_> = names.iter().filter(|name| !text.contains(**name)).collect();
        ensure!(missing.is_empty(), "`{line}` lacks {missing:?}");
    }
    Ok(())
}

fn a_slip_gets_a_suggestion() -> Result<()> {
    let folder = TempDir::new()?;
    fs::write(folder.path().join("a.conf"), "port 0\nmax_clients 5\ninclde b.conf\n")?;
    for (line, status, text) in [
        ("--prot 0", 1, "unknown option \"prot\"; did you mean `port`?"),
        ("--port 0 --maxmem 1gb", 1, "did you mean `maxmemory`?"),
        ("--verison", 1, "did you mean `version`?"),
        ("--port 0 --zzzzzz 1", 1, "`rutile --help` lists the options"),
        ("a.conf", 1, "line 2: unknown option \"max_clients\"; did you mean `maxclients`?"),
        ("a.conf", 1, "line 3: unknown option \"inclde\"; did you mean `include`?"),
        ("improt a.rdb", 1, "did you mean `import`?"),
        ("checkconfig a.conf", 1, "did you mean `check-config`?"),
        ("zzzzzz", 1, "no subcommand or config file"),
        ("missing.conf", 1, "cannot read \"missing.conf\""),
        ("help exprot", 1, "did you mean `export`?"),
        ("import --mrege a.rdb", 1, "did you mean `merge`?"),
        ("export a.rdb --dri data", 1, "did you mean `dir`?"),
        ("export", 1, "<FILE>"),
        ("compare --tls-ca-file ca.pem", 2, "did you mean `tls-"),
        ("compare", 2, "<URL>"),
    ] {
        expect(folder.path(), line, status, text)?;
    }
    Ok(())
}

fn check_config_names_each_problem() -> Result<()> {
    let folder = TempDir::new()?;
    let folder = folder.path();
    fs::write(folder.join("users.acl"), "user ann on\nuser bob +nosuch\n")?;
    for (text, causes) in [
        (
            "port 70000\n\ndir a b",
            &["line 1: bad value for `port`", "line 3: bad value for `dir`"][..],
        ),
        ("include missing.conf", &["line 1: cannot read \"missing.conf\""]),
        ("aclfile users.acl", &["\"users.acl\", line 2", "+nosuch"]),
        (
            "tls-port 1\ntls-auth-clients no\ntls-cert-file gone.crt",
            &["`tls-cert-file` \"gone.crt\""],
        ),
        ("namespace shop", &["`pd` is not set"]),
        ("backup-dir gs://bucket", &["line 1", "neither a folder nor an s3:// URL"]),
        (
            "pd 127.0.0.1:1\ntikv-ca-cert-file a\ntikv-cert-file b\ntikv-key-file c",
            &["cannot read `tikv-ca-cert-file` \"a\""],
        ),
    ] {
        fs::write(folder.join("a.conf"), text)?;
        causes.iter().try_for_each(|it| expect(folder, "check-config a.conf", 1, it).map(drop))?;
    }
    expect(folder, "check-config --timeout soon", 1, "bad value for `timeout`")?;
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/dist/rutile.conf");
    ensure!(run(folder, ["check-config", example], 0)?.starts_with("no problems in "));
    Ok(())
}

fn check_config_leaves_no_trace() -> Result<()> {
    let (folder, taken) = (TempDir::new()?, TcpListener::bind("127.0.0.1:0")?);
    let address = taken.local_addr()?;
    let text =
        "dir data\nlogfile log\npidfile pid\nunixsocket socket\nbackup-dir backups\ndaemonize yes";
    fs::write(folder.path().join("a.conf"), text)?;
    // A server could not listen on this port, and would connect to it as to PD.
    for options in [format!("--port {}", address.port()), format!("--pd {address}")] {
        let line = format!("check-config a.conf {options}");
        let output = expect(folder.path(), &line, 0, "no problems in ")?;
        ensure!(output.contains("no effect here: daemonize"), "{output}");
    }
    taken.set_nonblocking(true)?;
    ensure!(taken.accept().is_err(), "it has connected to PD");
    ensure!(fs::read_dir(&folder)?.count() == 1, "it has made a file");
    Ok(())
}

fn operands_stand_among_options() -> Result<()> {
    let folder = TempDir::new()?;
    let folder = folder.path();
    Rutile::start(&folder.join("data"), &[])?.connect()?.run("SET a 1")?;
    fs::write(folder.join("a.conf"), "dir copy")?;
    for (line, text) in [
        ("export a.rdb --dir data", "exported 1 keys"),
        ("export --dir data --salvage b.rdb", "met no damage"),
        ("import a.rdb a.conf", "imported 1 keys"),
        ("import a.rdb --replace a.conf --bind 127.0.0.1 -::1", "imported 1 keys"),
        ("import --DIR=copy --merge --map-db 0:1 --databases 2 -- b.rdb", "imported 1 keys"),
        ("check --databases 2 a.conf", "no problems in 2 keys"),
    ] {
        expect(folder, line, 0, text)?;
    }
    expect(folder, "import a.rdb --map-db 0:1 --map-db 0:2", 1, "maps database 0 twice")?;
    // The server's own form has no operands after an option.
    expect(folder, "--port 0 --dir data a.conf", 1, "it takes one value").map(drop)
}

fn export_replaces_only_its_own_files() -> Result<()> {
    let site = Site::new(Backend::Embedded)?;
    let (server, mut client) = site.serve("--dir data")?;
    client.run("SET key 1")?;
    stop(server)?;
    site.write("rutile.conf", "dir data\n")?;
    site.write("redis.rdb", b"REDIS0009\xff\0\0\0\0\0\0\0\0")?;
    for name in ["rutile.conf", "redis.rdb", "data/store/manifest", "data/commits"] {
        let before = site.read(name)?;
        site.refused(&format!("export {name} --dir data"), &["is not replaced"])?;
        ensure!(site.read(name)? == before, "{name} has changed");
    }
    site.write("own.rdb", "")?;
    (0..2).try_for_each(|_| site.run("export own.rdb --dir data").map(drop))
}

fn a_report_that_cannot_be_printed() -> Result<()> {
    let folder = TempDir::new()?;
    let check =
        |out: Stdio| program().current_dir(&folder).arg("check-config").stdout(out).output();
    let (reader, writer) = std::io::pipe()?;
    drop(reader);
    let unread = check(writer.into())?;
    ensure!(unread.status.success(), "{unread:?}");
    // Writing to a socket that is not connected fails.
    let failed = check(OwnedFd::from(UnixDatagram::unbound()?).into())?;
    let said = String::from_utf8_lossy(&failed.stderr);
    ensure!(failed.status.code() == Some(1) && said.contains("cannot print"), "{failed:?}");
    Ok(())
}

fn compare_takes_its_urls_anywhere() -> Result<()> {
    let folder = TempDir::new()?;
    let server = Rutile::start(&folder.path().join("data"), &["--requirepass", "sesame"])?;
    let mut client = server.connect()?;
    client.run("AUTH sesame")?;
    client.run("SET a 1")?;
    fs::write(folder.path().join("a.conf"), "timeout 0")?;
    let url = |db| format!("redis://:sesame@{}/{db}", server.address);
    for form in [
        "A B --tls-ca-cert-file ca.pem",
        "--tls-ca-cert-file ca.pem A B",
        "A --tls-protocols TLSv1.2 TLSv1.3 B",
        "--masterauth other A --tls-key-file=key.pem B",
        "A B a.conf",
        "a.conf A B",
        "A a.conf B",
    ] {
        let line = format!("compare {form}").replace('A', &url(0)).replace('B', &url(1));
        expect(folder.path(), &line, 1, "db 0 \"a\": only in the first")?;
    }
    Ok(())
}

fn no_error_repeats_a_password() -> Result<()> {
    let (folder, unused) = (TempDir::new()?, TcpListener::bind("127.0.0.1:0")?);
    let (folder, address) = (folder.path(), unused.local_addr()?);
    drop(unused);
    let lines = "pd https://a:sesame@pd:1\nbackup-dir s3://a:sesame@b\n\
        requirepass=sesame\nrequirepasssesame\nmasterauth open sesame\nuser a on >open sesame\n\
        user b on #sesame\ntls-key-file-pass sesame\nrequirepas sesame\nrequirepass \"sesame";
    fs::write(folder.join("bad.conf"), lines)?;
    fs::write(folder.join("good.conf"), "port 0")?;
    for (form, cause) in [
        ("compare --tls-ca-cert-file ca.pem URL URL", ""),
        ("compare URL URL URL", "cannot read"),
        ("compare URL URL good.conf URL", "unexpected argument"),
        ("compare URL URL --tls-ca-cert-file URL", ""),
        ("compare URL --tls-ca-cert-file URL", "not provided"),
        ("compare URL URL -a sesame", "unexpected argument '-a'"),
        ("compare URL URL --password sesame", "unknown option"),
        ("compare URL URL --URL", "unknown option"),
        ("compare URL URL --help=URL", "unexpected value"),
        ("comapre URL URL", "did you mean `compare`?"),
        ("URL", ""),
        ("help URL", "unrecognized subcommand"),
        ("completions URL", "invalid value"),
        ("man --requirepass=sesame", "unexpected argument"),
        ("import URL", "cannot import"),
        ("import a.rdb --map-db URL", "FROM:TO"),
        ("import a.rdb --requirepass open sesame", "it takes one value"),
        ("restore URL", "cannot restore"),
        ("restore s3://key:sesame@bucket", "an S3 URL is"),
        ("restore backups --to=URL", "is not a time"),
        ("check masterauth sesame", "unexpected argument"),
        ("check-config --pd 127.0.0.1:1,URL/0", "takes no user or password"),
        ("check-config --bind URL", "takes no user or password"),
        ("check-config bad.conf", "line 10"),
        ("check-config bad.conf", "an S3 URL is"),
        ("good.conf sesame", "only options"),
        ("-asesame", "unexpected argument '-a'"),
        ("--port 0 --requirepass --sesame", "--requirepass=VALUE"),
        ("--port 0 --requirepass:sesame", "did you mean `requirepass`?"),
        ("--port 0 --requirpass=sesame", "did you mean `requirepass`?"),
        ("--port 0 --user ann on sesame", "bad value for `user`"),
    ] {
        for login in ["rediss://:sesame", "redis://ann:\"sesame\\", "ann:sesame"] {
            let line = form.replace("URL", &format!("{login}@{address}"));
            let status = if form.starts_with("compare") { 2 } else { 1 };
            let output = expect(folder, &line, status, cause)?;
            ensure!(!output.contains("sesame"), "`{line}` says: {output}");
        }
    }
    for start in [&["--port", "0", "--requirepass"][..], &["import"], &["compare"]] {
        let secret = OsStr::from_bytes(b"redis://:sesame\xff@127.0.0.1:0");
        let args = start.iter().map(OsStr::new).chain([secret]);
        let output = run(folder, args, if start == ["compare"] { 2 } else { 1 })?;
        ensure!(!output.contains("sesame"), "{start:?}: {output}");
    }
    Ok(())
}
