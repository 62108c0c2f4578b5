# The real training recordings, as rig folders under --data.root.
# They are licensed for non-commercial use only, and so are weights trained on them.
data:
  real:
    # KITTI's raw scans are not compensated for motion, so each has its drive's rough speed.
    - {path: kitti-0001, share: 14, speed_m_s: 12}
    - {path: kitti-0005, share: 24, speed_m_s: 4}
    - {path: kitti-0013, share: 16, speed_m_s: 11}
    # Single frames from many drives: the speed is an assumed average.
    - {path: kitti-object-a, share: 33, speed_m_s: 9}
    - {path: kitti-object-b, share: 3, speed_m_s: 9}
    - {path: kitti-object-c, share: 2, speed_m_s: 9}
    - {path: kitti-object-d, share: 1, speed_m_s: 9}
    - {path: ddad-1, share: 3}
    # scripts/train-bundled first replaces the extrinsics of these five by calibrating them.
    # The references of the two front cameras appear to be about 0.5° off, hence their small shares.
    - {path: nuscenes-front, share: 2}
    - {path: nuscenes-front-left, share: 8}
    - {path: nuscenes-back-right, share: 8}
    - {path: lyft-front, share: 3}
    - {path: lyft-back-left, share: 7}
    # One image, whose reference appears to be 0.3° off.
    - {path: rellis, share: 0.2}
