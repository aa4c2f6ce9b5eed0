"""Subsets of the archives for slow benchmarks. `python benchmarks/subsets.py UCR_20` prints one for --datasets."""

import sys

# Chosen before any run: spread evenly over the alphabet, among the UCR-80 datasets that have a published TS2Vec
# figure, at most 1,000 cases and at most 512 steps.
UCR_20 = """
    Adiac AllGestureWiimoteZ BME BirdChicken Chinatown CricketY DiatomSizeReduction DistalPhalanxTW ECGFiveDays
    FiftyWords Fungi GestureMidAirD3 GesturePebbleZ2 GunPointMaleVersusFemale MiddlePhalanxOutlineAgeGroup
    PickupGestureWiimoteZ ProximalPhalanxOutlineCorrect SmoothSubspace Trace WordSynonyms
"""
# The UCR-80 datasets with five cases of each class on which MultiRocket-Hydra was expected to be quickest.
UCR_32 = """
    ArrowHead BME Beef BeetleFly BirdChicken Car Chinatown Coffee DistalPhalanxOutlineAgeGroup
    DistalPhalanxOutlineCorrect DistalPhalanxTW DodgerLoopDay DodgerLoopGame DodgerLoopWeekend ECG200 GunPoint
    GunPointAgeSpan GunPointMaleVersusFemale GunPointOldVersusYoung MiddlePhalanxOutlineAgeGroup
    MiddlePhalanxOutlineCorrect MiddlePhalanxTW PickupGestureWiimoteZ ProximalPhalanxOutlineAgeGroup
    ProximalPhalanxOutlineCorrect ProximalPhalanxTW ShakeGestureWiimoteZ SmoothSubspace SyntheticControl Trace UMD
    Wine
"""
# UEA-13 without its two largest, LSST and PenDigits.
UEA_11 = """
    ArticularyWordRecognition AtrialFibrillation BasicMotions Cricket ERing FingerMovements HandMovementDirection
    Handwriting JapaneseVowels RacketSports StandWalkJump
"""

if __name__ == "__main__":
    print(",".join(globals()[sys.argv[1]].split()))
