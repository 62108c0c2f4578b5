"""From a recording to views: keyframe selection, loading and motion compensation."""
