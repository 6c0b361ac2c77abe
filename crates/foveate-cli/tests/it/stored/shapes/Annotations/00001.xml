<annotation>
<filename>00001.jpg</filename>
<size><width>64</width><height>64</height><depth>3</depth></size>
<object><name>square</name><bndbox><xmin>1</xmin><ymin>42</ymin><xmax>20</xmax><ymax>61</ymax></bndbox></object>
<object><name>circle</name><bndbox><xmin>7</xmin><ymin>8</ymin><xmax>23</xmax><ymax>24</ymax></bndbox></object>
<object><name>square</name><bndbox><xmin>34</xmin><ymin>39</ymin><xmax>54</xmax><ymax>59</ymax></bndbox></object>
</annotation>
