//! Downloads a package directly from a conda channel, on machines without micromamba.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rattler_conda_types::{Channel, ChannelConfig, Subdir};
use sha2::{Digest, Sha256};

use super::{CondaPackage, MIRROR_VARIABLE};

/// Well above the largest pinned archive. Prevents a faulty mirror from filling the disk.
const MAX_ARCHIVE_BYTES: u64 = 512 << 20;
const IDLE_TIMEOUT: Duration = Duration::from_mins(1);

/// Downloads `package`, verifies its checksum, and then extracts it to `destination`.
pub(crate) fn download_package(
    channel: &str,
    package: CondaPackage,
    destination: &Path,
) -> Result<(), String> {
    let CondaPackage {
        name,
        version,
        build,
        extension,
        ..
    } = package;
    let file = format!("{name}-{version}-{build}.{extension}");
    let archive = destination.with_file_name(&file);
    // Uses a separate thread, since the caller may be inside a Tokio runtime.
    let result = std::thread::scope(|scope| {
        scope
            .spawn(|| download_archive(channel, &file, &archive))
            .join()
    });
    let sha256 = result
        .map_err(|_| "the download thread panicked")?
        .map_err(|error| format!("{error:#} (set {MIRROR_VARIABLE} to the URL of a mirror)"))?;
    package.verify_checksum(&sha256)?;
    rattler_package_streaming::fs::extract(&archive, destination)
        .map_err(|error| format!("cannot unpack {file}: {error}"))?;
    Ok(())
}

/// Downloads `file` from `channel` to the path `archive`, and returns its SHA-256.
#[tokio::main(flavor = "current_thread")]
async fn download_archive(channel: &str, file: &str, archive: &Path) -> anyhow::Result<String> {
    let channel = Channel::from_str(channel, &ChannelConfig::default_with_root_dir("/".into()))?;
    let url = channel.platform_url(Subdir::Linux64).join(file)?;
    // Fails only if a provider is already installed.
    #[allow(
        deprecated,
        reason = "kube already depends on ring, and the pinned checksum ensures integrity"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client = reqwest::Client::builder()
        .connect_timeout(IDLE_TIMEOUT)
        .read_timeout(IDLE_TIMEOUT)
        .build()?;
    // Errors omit the URL, which may contain a token.
    let response = client
        .get(url)
        .send()
        .await
        .and_then(reqwest::Response::error_for_status);
    let mut response = response
        .map_err(reqwest::Error::without_url)
        .with_context(|| format!("cannot fetch {file}"))?;

    let progress = ProgressBar::new(response.content_length().unwrap_or_default())
        .with_style(ProgressStyle::with_template(
            "{bar:40} {bytes} of {total_bytes}, {eta} left",
        )?)
        .with_finish(ProgressFinish::AndClear);
    let mut archive_file = std::fs::File::create(archive)?;
    let mut hasher = Sha256::new();
    while let Some(chunk) = response
        .chunk()
        .await
        .map_err(reqwest::Error::without_url)?
    {
        progress.inc(chunk.len() as u64);
        anyhow::ensure!(
            progress.position() <= MAX_ARCHIVE_BYTES,
            "{file} is larger than {} MiB",
            MAX_ARCHIVE_BYTES >> 20
        );
        hasher.update(&chunk);
        archive_file.write_all(&chunk)?;
    }
    Ok(hex::encode(hasher.finalize()))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Cursor};
    use std::net::TcpListener;
    use std::os::unix::fs::PermissionsExt;
    use std::sync::{Arc, Mutex};
    use std::{fs, process, thread};

    use rattler_conda_types::compression_level::CompressionLevel;
    use rattler_package_streaming::write::{write_conda_package, write_tar_bz2_package};

    use super::super::PackageInstaller;
    use super::*;

    fn build_archive(extension: &str) -> Vec<u8> {
        let directory = tempfile::tempdir().unwrap();
        let files =
            ["bin/tool", "bin/unused", "info/index.json"].map(|path| directory.path().join(path));
        for file in &files {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "#!/bin/sh\necho ran\n").unwrap();
            fs::set_permissions(file, fs::Permissions::from_mode(0o755)).unwrap();
        }
        let mut bytes = Cursor::new(Vec::new());
        let level = CompressionLevel::Lowest;
        match extension {
            "conda" => write_conda_package(
                &mut bytes,
                directory.path(),
                &files,
                level,
                None,
                "tool-1.0-0",
                None,
                None,
            ),
            _ => write_tar_bz2_package(&mut bytes, directory.path(), &files, level, None, None),
        }
        .unwrap();
        bytes.into_inner()
    }

    /// Starts a channel that sends `responses` (status, content length, body) in order. Returns an
    /// installer for it, and the request lines that it receives.
    fn start_mock_channel(
        cache: &Path,
        responses: Vec<(u16, usize, Vec<u8>)>,
    ) -> (PackageInstaller, Arc<Mutex<Vec<String>>>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let channel = format!("http://{}/mirror", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let request_lines = requests.clone();
        thread::spawn(move || {
            for (status, length, body) in responses {
                let (mut stream, _) = listener.accept().unwrap();
                let header_lines: Vec<_> = BufReader::new(&stream)
                    .lines()
                    .map(Result::unwrap)
                    .take_while(|line| !line.is_empty())
                    .collect();
                request_lines.lock().unwrap().push(header_lines[0].clone());
                write!(
                    stream,
                    "HTTP/1.1 {status} X\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n"
                )
                .unwrap();
                stream.write_all(&body).unwrap();
            }
        });
        (
            PackageInstaller {
                cache_directory: cache.to_owned(),
                channel,
                micromamba: None,
            },
            requests,
        )
    }

    fn build_package<'a>(extension: &'a str, sha256: &'a str) -> CondaPackage<'a> {
        CondaPackage {
            name: "tool",
            version: "1.0",
            build: "0",
            extension,
            sha256,
            executables: &["tool"],
        }
    }

    #[test]
    fn installer_downloads_once_for_concurrent_callers() {
        for extension in ["conda", "tar.bz2"] {
            let cache = tempfile::tempdir().unwrap();
            let bytes = build_archive(extension);
            let sha256 = hex::encode(Sha256::digest(&bytes));
            let (installer, requests) =
                start_mock_channel(cache.path(), vec![(200, bytes.len(), bytes)]);
            thread::scope(|scope| {
                for _ in 0..4 {
                    scope.spawn(|| {
                        assert!(
                            installer
                                .install_package(build_package(extension, &sha256))
                                .unwrap()
                                .exists()
                        )
                    });
                }
            });
            let expected = format!("GET /mirror/linux-64/tool-1.0-0.{extension} HTTP/1.1");
            assert_eq!(*requests.lock().unwrap(), [expected]);
            let directory = cache.path().join("tool-1.0");
            assert_eq!(
                fs::metadata(directory.join("tool"))
                    .unwrap()
                    .permissions()
                    .mode()
                    & 0o100,
                0o100
            );
            assert_eq!(
                process::Command::new("sh")
                    .arg(directory.join("tool"))
                    .output()
                    .unwrap()
                    .stdout,
                b"ran\n"
            );
            assert!(
                !directory.join("unused").exists()
                    && !cache.path().join("tool-1.0.partial").exists()
            );
        }
    }

    #[test]
    fn installer_recovers_after_missing_truncated_or_corrupt_archive() {
        let cache = tempfile::tempdir().unwrap();
        let bytes = build_archive("conda");
        let sha256 = hex::encode(Sha256::digest(&bytes));
        let length = bytes.len();
        let corrupt = [bytes.as_slice(), b"x"].concat();
        let truncated = bytes[..length / 2].to_vec();
        let responses = vec![
            (404, 0, vec![]),
            (200, length, truncated),
            (200, length + 1, corrupt),
            (200, length, bytes),
        ];
        let (installer, _) = start_mock_channel(cache.path(), responses);
        for cause in ["404", MIRROR_VARIABLE, "SHA-256 mismatch"] {
            let error = installer
                .install_package(build_package("conda", &sha256))
                .unwrap_err()
                .to_string();
            assert!(
                error.contains("tool-1.0") && error.contains(cause),
                "{error}"
            );
            assert!(!cache.path().join("tool-1.0").exists());
        }
        assert!(
            installer
                .install_package(build_package("conda", &sha256))
                .unwrap()
                .join("tool")
                .exists()
        );
    }
}
