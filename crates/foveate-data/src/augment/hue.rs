//! Rotation of hue as a matrix on RGB.

/// Rodrigues' rotation about the grey axis: the matrix's factors, by how far a column is to the right of the diagonal.
pub(super) fn hue_rotation(degrees: f32) -> [f32; 3] {
    let (sin, cos) = degrees.to_radians().sin_cos();
    let (along, across) = ((1.0 - cos) / 3.0, sin / 3.0_f32.sqrt());
    [cos + along, along - across, along + across]
}
