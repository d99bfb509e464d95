//! `pennant render`.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use rayon::prelude::*;

use super::{check_clusters, get_input_mode, inputs, print_diagnostics};
use crate::cli::connection::ConnectionArgs;
use crate::cli::input::ManifestArgs;
use crate::preview::render::{
    ManifestFormat, MemberOutput, RenderOutput, collect_render_diagnostics,
};

const OUTPUT_BUFFER_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
pub(crate) struct RenderArgs {
    #[command(flatten)]
    input: ManifestArgs,
    /// Print only the manifests for this member
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    output: ManifestFormat,
    /// Write DIR/CLUSTER/manifests.yaml (or .json) for each member instead
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
}

pub(crate) fn run_render(
    args: RenderArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<ExitCode> {
    let (plan_set, locations) = inputs::plan_inputs(&args.input, connection_args)?;
    let cluster_filter = args.cluster.as_deref();
    let input_mode = get_input_mode(&args.input);
    let diagnostics = collect_render_diagnostics(&plan_set, &locations, cluster_filter, input_mode);
    if diagnostics.errors.is_empty() {
        let names: Vec<_> = plan_set
            .context
            .clusters
            .iter()
            .map(|cluster| cluster.name.as_str())
            .collect();
        check_clusters(&names, cluster_filter, input_mode)?;
    }
    // Partial output is not printed: a consumer could treat it as complete and prune the rest.
    if !print_diagnostics(&diagnostics) {
        return Ok(ExitCode::FAILURE);
    }

    let output = RenderOutput::new(&plan_set, cluster_filter, args.output);
    if let Some(directory) = &args.output_dir {
        let file_name = if args.output == ManifestFormat::Yaml {
            "manifests.yaml"
        } else {
            "manifests.json"
        };
        output.members.par_iter().try_for_each(|member| {
            let directory = directory.join(member.name);
            write_manifest_file(&output, member, &directory, file_name)
                .with_context(|| format!("cannot write {}", directory.join(file_name).display()))
        })?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut writer = BufWriter::with_capacity(OUTPUT_BUFFER_BYTES, io::stdout().lock());
    let result = match (cluster_filter, &output.members[..]) {
        (Some(_), [member]) => output.write_member(member, &mut writer),
        _ => output.write_all_members(&mut writer),
    };
    match result.and_then(|()| writer.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the manifests to standard output")
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// Replaces the file atomically. Only its owner can read it, since it may contain Secrets.
fn write_manifest_file(
    output: &RenderOutput<'_>,
    member: &MemberOutput<'_>,
    directory: &Path,
    file_name: &str,
) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    let mut file = BufWriter::with_capacity(
        OUTPUT_BUFFER_BYTES,
        tempfile::NamedTempFile::new_in(directory)?,
    );
    output.write_member(member, &mut file)?;
    file.into_inner()?.persist(directory.join(file_name))?;
    Ok(())
}
