from .data.dataset import Dataset as Dataset
from .deployment.export.formats import export as export
from .deployment.streaming.stream import Stream as Stream
from .deployment.timeline import timeline as timeline
from .errors import InputError as InputError
from .evaluation.evaluate import evaluate as evaluate
from .io.read import read as read
from .labelling.explanation import explain_predictions as explain_predictions
from .labelling.label_errors import find_label_errors as find_label_errors
from .labelling.search import find_similar as find_similar
from .labelling.segmentation import find_segments as find_segments
from .labelling.selection import suggest_cases as suggest_cases
from .models.anomaly.detector import AnomalyDetector as AnomalyDetector
from .models.chorustic.estimators import ChorusTIC as ChorusTIC
from .models.chorustic.estimators import ChorusTICClassifier as ChorusTICClassifier
from .models.default.estimators import Classifier as Classifier
from .models.default.estimators import Regressor as Regressor
from .models.embedder.estimator import Embedder as Embedder
from .models.serialization import load as load
from .models.ts2vec.detector import TS2VecDetector as TS2VecDetector
from .models.ts2vec.estimators import TS2Vec as TS2Vec
from .models.ts2vec.estimators import TS2VecClassifier as TS2VecClassifier
from .models.ts2vec.forecaster import TS2VecForecaster as TS2VecForecaster
from .models.ts2vec_fm.estimators import TS2VecFM as TS2VecFM
from .models.ts2vec_fm.estimators import TS2VecFMClassifier as TS2VecFMClassifier

__version__: str
