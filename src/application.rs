//! Applications: the inputs and outputs of a render, bundles and generated values. No I/O.

pub(crate) mod archive;
pub(crate) mod bundle;
mod field_path;
mod generated;
mod output;
pub(crate) mod references;
mod request;
pub(crate) mod secret_reference;
pub(crate) mod sensitive;
pub(crate) mod upgrade_hooks;
pub(crate) mod values;

use serde_json::Value;

pub(crate) use self::generated::MemberValues;
pub(crate) use self::output::{RenderOutput, list_crd_api_versions, normalize_objects};
pub(crate) use self::request::{RenderRequest, build_render_request};
use crate::api::object::ObjectKey;

/// Returns the hub's Secret or ConfigMap with the given key.
pub(crate) type ObjectGetter<'a> = dyn FnMut(&ObjectKey) -> Option<Value> + 'a;
/// Like [`ObjectGetter`], for several threads.
pub(crate) type ObjectLookup<'a> = dyn Fn(&ObjectKey) -> Option<Value> + Sync + 'a;
/// Performs the render of an application for a preview, which has no I/O of its own.
pub(crate) type ApplicationRenderer =
    fn(&ObjectKey, &RenderRequest, &ObjectLookup) -> Result<RenderOutput, String>;
