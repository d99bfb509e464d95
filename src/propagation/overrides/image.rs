//! Rewrites one component of an image reference.

use crate::api::overrides::{ImageComponent, ImageOverrider, OverriderOperator};
use crate::propagation::interpreter::image::{
    ImageReference, is_valid_digest, is_valid_tag, parse_reference,
};

/// A failed image rewrite. The messages omit the value, since a predicate can point into a Secret.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ImageError {
    #[error("the current value is not a valid image reference")]
    InvalidReference,
    #[error("the new tag is neither a valid tag nor a digest")]
    InvalidTag,
    #[error("the rewritten value is not a valid image reference")]
    MalformedResult,
}
/// Returns `image` with `overrider` applied.
pub(crate) fn rewrite_reference(
    image: &str,
    overrider: &ImageOverrider,
) -> Result<String, ImageError> {
    let ImageReference {
        mut registry,
        mut repository,
        mut tag,
        mut digest,
    } = parse_reference(image).ok_or(ImageError::InvalidReference)?;
    let current = match overrider.component {
        ImageComponent::Registry => registry,
        ImageComponent::Repository => repository,
        ImageComponent::Tag if tag.is_empty() => digest,
        ImageComponent::Tag => tag,
    };
    let new = match overrider.operator {
        OverriderOperator::Add => &[current, &overrider.value].concat(),
        OverriderOperator::Replace => overrider.value.as_str(),
        OverriderOperator::Remove => "",
    };
    match (overrider.component, overrider.operator) {
        (ImageComponent::Registry, _) => registry = new,
        (ImageComponent::Repository, _) => repository = new,
        (ImageComponent::Tag, OverriderOperator::Remove) if tag.is_empty() => digest = "",
        (ImageComponent::Tag, OverriderOperator::Remove) => tag = "",
        // A digest takes precedence over a tag, so the old digest would make the new tag
        // ineffective.
        (ImageComponent::Tag, _) if is_valid_tag(new) => {
            tag = new;
            digest = "";
        }
        (ImageComponent::Tag, _) if is_valid_digest(new) => {
            tag = "";
            digest = new;
        }
        (ImageComponent::Tag, _) => return Err(ImageError::InvalidTag),
    }
    let get_separator =
        |component: &str, separator| if component.is_empty() { "" } else { separator };
    let result = [
        registry,
        get_separator(registry, "/"),
        repository,
        get_separator(tag, ":"),
        tag,
        get_separator(digest, "@"),
        digest,
    ]
    .concat();
    if parse_reference(&result).is_some() {
        Ok(result)
    } else {
        Err(ImageError::MalformedResult)
    }
}
