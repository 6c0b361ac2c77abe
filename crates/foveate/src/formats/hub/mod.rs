//! Pinned backbone weights from Hugging Face, kept in the cache that `huggingface_hub` also uses.

mod config;
mod download;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{Context, SHA256};

use self::config::Config;
use crate::error::{Error, Result};

const FILE_NAME: &str = "model.safetensors";

/// One revision of a repository's `model.safetensors`.
struct PinnedFile<'a> {
    repository: &'a str,
    /// The `X-Repo-Commit` header of the file's download.
    revision: &'a str,
    sha256: &'a str,
}

const PINNED_FILES: &[PinnedFile] = &[
    PinnedFile {
        repository: "timm/efficientnet_b0.ra_in1k",
        revision: "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
        sha256: "d569899762ea9b1384ee07f4af64805cf8caa1c55f9253ebb1080dc40e87a2cd",
    },
    PinnedFile {
        repository: "timm/mobilenetv2_100.ra_in1k",
        revision: "5afa12513b048c79b9147a5d210e9bdc50035481",
        sha256: "55ea4fb3a96010b933710ebf44fc965b070d5cd054d3f35e44f2d1320b4a714e",
    },
    PinnedFile {
        repository: "timm/resnet18.a1_in1k",
        revision: "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        sha256: "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    },
    PinnedFile {
        repository: "timm/resnet50.a1_in1k",
        revision: "767268603ca0cb0bfe326fa87277f19c419566ef",
        sha256: "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    },
    PinnedFile {
        repository: "timm/vgg16.tv_in1k",
        revision: "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
        sha256: "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
    },
];

/// The path of a repository's `model.safetensors`, which is downloaded unless the cache has it.
pub(super) fn fetch(repository: &str) -> Result<PathBuf> {
    find_pinned_file(repository)?.fetch(&Config::from_variables(|name| std::env::var_os(name))?)
}

fn find_pinned_file(repository: &str) -> Result<&'static PinnedFile<'static>> {
    let pinned = PINNED_FILES.iter().find(|pinned| pinned.repository == repository);
    pinned.ok_or_else(|| Error::invalid(format!("{repository} has no pinned revision")))
}

impl PinnedFile<'_> {
    fn fetch(&self, config: &Config) -> Result<PathBuf> {
        let Self { repository, revision, sha256 } = *self;
        let flat_name = repository.replace('/', "--");
        let directory = config.cache_directory.join(format!("models--{flat_name}"));
        let snapshot = directory.join("snapshots").join(revision).join(FILE_NAME);
        // `huggingface_hub` may have stored the same content for another revision.
        let blob = directory.join("blobs").join(sha256);
        let legacy =
            config.legacy_directory.iter().map(|legacy| legacy.join(format!("{flat_name}.safetensors")));
        let mut candidates = [snapshot.clone(), blob].into_iter().chain(legacy);
        if let Some(path) = candidates.find(|path| self.matches_file(path)) {
            return Ok(path);
        }
        let url = format!("{}/{repository}/resolve/{revision}/{FILE_NAME}", config.endpoint);
        let result = match config.is_offline {
            true => Err(io::Error::other("HF_HUB_OFFLINE is set, and the cache has no intact copy")),
            false => download::download_file(&url, config.token.as_deref(), &snapshot, sha256),
        };
        result.map_err(|cause| {
            Error::invalid(format!(
                "cannot download {repository} from Hugging Face ({cause}); without a network, save its {FILE_NAME} \
                 as {}, or name a file with --set model.weights=FILE",
                snapshot.display()
            ))
        })?;
        Ok(snapshot)
    }

    fn matches_file(&self, path: &Path) -> bool {
        File::open(path)
            .and_then(|file| copy_and_hash(file, io::sink()))
            .is_ok_and(|sha256| sha256 == self.sha256)
    }
}

/// Copies `reader` to `writer`, and returns the SHA-256 of the bytes in hexadecimal.
fn copy_and_hash(mut reader: impl Read, mut writer: impl Write) -> io::Result<String> {
    let (mut context, mut chunk) = (Context::new(&SHA256), Vec::new());
    while reader.by_ref().take(1 << 20).read_to_end(&mut chunk)? > 0 {
        context.update(&chunk);
        writer.write_all(&chunk)?;
        chunk.clear();
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
