//! The private Postgres and NATS.

use std::{
    env, fs,
    net::SocketAddr,
    os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use luthier_protocol::{atomic, launch::tools_folder};
use rustix::process::Signal;
use tempfile::TempDir;
use walkdir::WalkDir;

use super::{
    Home,
    processes::{Process, tied_command},
};

const OLDEST_POSTGRES: u32 = 14;
/// A socket's whole path has at most 107 bytes.
const LONGEST_SOCKET_FOLDER: usize = 90;

/// Where set-up unpacks a server, laid out as a conda environment or as the system's packages are.
fn installed(program: &str) -> PathBuf {
    tools_folder().unwrap_or_default().join("servers").join(program)
}

/// Lets an unpacked Postgres find the libraries that were unpacked with it.
fn with_libraries(mut command: Command, program: &Path) -> Command {
    let root = installed("postgres");
    if root.canonicalize().is_ok_and(|root| program.starts_with(root)) {
        let folders = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|folder| root.join(folder));
        command.env("LD_LIBRARY_PATH", env::join_paths(folders).unwrap_or_default());
    }
    command
}

/// A Postgres must be of the major `version` that wrote the data, if there is any.
pub fn locate(program: &str, version: Option<u32>) -> Result<PathBuf> {
    let on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
    let mut folders: Vec<_> = on_path.into_iter().filter(|folder| folder.is_absolute()).collect();
    for root in [installed(program), "/".into()] {
        folders.extend(["bin", "usr/bin", "usr/sbin"].map(|folder| root.join(folder)));
        let versions = (OLDEST_POSTGRES..40).rev();
        folders.extend(
            versions
                .flat_map(|major| [format!("usr/lib/postgresql/{major}/bin"), format!("usr/pgsql-{major}/bin")])
                .map(|folder| root.join(folder)),
        );
    }
    let major = |path: &Path| {
        let output = with_libraries(Command::new(path), path).arg("--version").output().ok()?;
        // As in `postgres (PostgreSQL) 15.18`.
        str::from_utf8(&output.stdout)
            .ok()?
            .split(|c: char| !c.is_ascii_digit())
            .find_map(|number| number.parse::<u32>().ok())
    };
    let fits = |path: &PathBuf| {
        program != "postgres"
            || major(path).is_some_and(|major| version.map_or(major >= OLDEST_POSTGRES, |wanted| major == wanted))
    };
    folders.iter().flat_map(|folder| folder.join(program).canonicalize()).find(fits).with_context(|| match version {
        Some(version) => format!(
            "the data was written by PostgreSQL {version}, which cannot be found; install it, or put it on the PATH"
        ),
        None => format!("cannot find {program}; scripts/run installs it, or give the URL of one that is running"),
    })
}

/// Adds the server to `processes`, and gives its URL. It listens only on a socket in a private folder.
pub fn postgres(home: &Home, processes: &mut Vec<Process>, sockets: &mut Option<TempDir>) -> Result<String> {
    let (folder, data) = (home.path("postgres"), home.path("postgres/data"));
    let version = fs::read_to_string(data.join("PG_VERSION")).ok().and_then(|version| version.trim().parse().ok());
    let (program, account) = (locate("postgres", version)?, unprivileged_account()?);
    // QUIT makes Postgres leave at once, and recover at its next start.
    let command = |program: &Path| with_libraries(tied_command(program, "QUIT", account), program);
    fs::create_dir_all(&folder)?;
    if !data.exists() {
        atomic::write_folder(&data, |aside| {
            account.iter().try_for_each(|&[user, group]| chown(aside, Some(user), Some(group)))?;
            let mut initdb = command(&program.with_file_name("initdb"));
            initdb
                .args(["--username=luthier", "--auth=trust", "--encoding=UTF8", "--no-locale", "--data-checksums"])
                .arg(aside);
            let done = initdb.output().context("cannot run `setpriv`, which is part of util-linux")?;
            ensure!(done.status.success(), "initdb failed: {}", String::from_utf8_lossy(&done.stderr).trim());
            Ok(())
        })?;
    }
    // A backup may have been copied back under another owner.
    if let Some([user, group]) = account.filter(|[user, _]| data.metadata().is_ok_and(|data| data.uid() != *user)) {
        WalkDir::new(&data)
            .contents_first(true)
            .into_iter()
            .try_for_each(|entry| lchown(entry?.path(), Some(user), Some(group)))?;
    }
    fs::set_permissions(&data, fs::Permissions::from_mode(0o700))?;
    let is_plain = |path: &str| path.len() <= LONGEST_SOCKET_FOLDER && !path.contains([',', '"']);
    let socket = if folder.to_str().is_some_and(is_plain) {
        folder
    } else {
        sockets.insert(TempDir::with_prefix_in("luthier-", "/tmp")?).path().into()
    };
    // After a power cut, some other process may have the id in these files, which Postgres would take for itself.
    for file in [data.join("postmaster.pid"), socket.join(".s.PGSQL.5432.lock")] {
        let owner = fs::read_to_string(&file)
            .ok()
            .and_then(|text| fs::read(format!("/proc/{}/cmdline", text.lines().next()?)).ok());
        if !owner.is_some_and(|arguments| String::from_utf8_lossy(&arguments).contains("unix_socket_directories")) {
            let _ = fs::remove_file(file);
        }
    }

    let mut server = command(&program);
    server.arg("-D").arg(data).args(["-c", &format!("unix_socket_directories=\"{}\"", socket.display())]);
    // A failed statement's values may be secret.
    for setting in [
        "listen_addresses=",
        "port=5432",
        "shared_buffers=256MB",
        "log_min_error_statement=panic",
        "log_checkpoints=off",
    ] {
        server.args(["-c", setting]);
    }
    processes.push(Process::new("postgres", server, Signal::INT, home)?);
    let host: String = url::form_urlencoded::byte_serialize(socket.as_os_str().as_encoded_bytes()).collect();
    Ok(format!("postgres://luthier@/postgres?host={}", host.replace('+', "%20")))
}

/// Postgres refuses to run as root.
fn unprivileged_account() -> Result<Option<[u32; 2]>> {
    let id = |option, name| {
        str::from_utf8(&Command::new("id").args([option, name]).output().ok()?.stdout).ok()?.trim().parse().ok()
    };
    let account = || ["postgres", "nobody"].into_iter().find_map(|name| Some([id("-u", name)?, id("-g", name)?]));
    rustix::process::geteuid()
        .is_root()
        .then(|| account().context("there is no user `postgres` or `nobody` to run Postgres as"))
        .transpose()
}

/// Adds the server to `processes`, and gives its URL. Its token is in private files only.
pub fn nats(home: &Home, address: SocketAddr, processes: &mut Vec<Process>) -> Result<String> {
    let (program, token, file) =
        (locate("nats-server", None)?, home.secret("LUTHIER_NATS_TOKEN", "nats.token")?, home.path("nats.json"));
    atomic::write_json(&file, &serde_json::json!({"listen": address, "authorization": {"token": token}}))?;
    let mut server = tied_command(&program, "KILL", None);
    server.arg("--config").arg(file).args(["--jetstream", "--store_dir"]).arg(home.path("nats"));
    processes.push(Process::new("nats", server, Signal::INT, home)?);
    Ok(format!("nats://{token}@{address}"))
}
